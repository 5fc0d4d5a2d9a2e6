"""How to encode a column chunk: as its writer did, but without work that buys nothing."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pyarrow as pa
from pyarrow import types

from impute_dask.storage.parquet.format import DICTIONARY, ColumnChunk, Encoding, Page, Type
from impute_dask.table.arrays import slots

# pyarrow cannot write Hadoop's framing of LZ4 (5), which the format has replaced with LZ4_RAW (7).
CODECS = {0: "none", 1: "snappy", 2: "gzip", 4: "brotli", 5: "lz4", 6: "zstd", 7: "lz4"}
_KEPT_ENCODINGS = (
    Encoding.DELTA_BINARY_PACKED,
    Encoding.DELTA_LENGTH_BYTE_ARRAY,
    Encoding.DELTA_BYTE_ARRAY,
    Encoding.BYTE_STREAM_SPLIT,
)
_WIDTHS: dict[int | None, int] = {Type.INT32: 4, Type.INT64: 8, Type.FLOAT: 4, Type.DOUBLE: 8}

_LEVELS = {"gzip": 6, "brotli": 4, "zstd": 1}
"""pyarrow's own for gzip and brotli, 9 and 8, take up to twice as long for much the same size."""
_HASTY_ZSTD = -7
_HASTY_GROWTH = 1.06
_TRIAL_STRETCHES, _STRETCH_BYTES = 4, 2**13


@dataclass(frozen=True)
class Style:
    codec: str = "zstd"
    dictionary: bool = False
    encoding: str | None = None
    """In a nested column it is for the integers, and `dictionary` is for the other leaves."""
    page_index: bool = False
    bloom_filter: bool = False
    checksums: bool = False
    level: int | None = None
    """Of compression. None until it is `tuned`."""

    @classmethod
    def like(cls, column: ColumnChunk) -> "Style":
        meta, dictionary = column.meta, _dictionary_paid(column)
        kept = [e.name for e in _KEPT_ENCODINGS if e in meta.encodings]
        return cls(
            CODECS[meta.codec],
            dictionary,
            kept[0] if kept and not dictionary else None,
            page_index=column.offset_index_offset is not None,
            bloom_filter=meta.bloom_filter_offset is not None and meta.type != Type.BOOLEAN,
        )

    @classmethod
    def new(cls, beside: ColumnChunk) -> "Style":
        return cls(CODECS[beside.meta.codec], dictionary=True)

    def tuned(self, array: pa.Array) -> "Style":
        """zstd spends most of a run's time on the noise in the last digits of floats, to save a
        twentieth. A trial on a few cells tells whether its hasty level would do about as well."""
        if self.level is not None or self.codec not in _LEVELS:
            return self
        is_bare = not (self.dictionary or self.encoding) and types.is_floating(array.type)
        is_hasty = self.codec == "zstd" and is_bare and _haste_pays(array)
        return _at_level(self, _HASTY_ZSTD if is_hasty else _LEVELS[self.codec])


@cache
def _at_level(style: Style, level: int) -> Style:
    return replace(style, level=level)


def _haste_pays(array: pa.Array) -> bool:
    width = array.type.byte_width
    length, step = _STRETCH_BYTES // width, len(array) // _TRIAL_STRETCHES
    if step < 2 * length:
        return False
    stretches = (array.slice(i * step, length).drop_null() for i in range(_TRIAL_STRETCHES))
    cells = np.concatenate([slots(stretch, f"u{width}") for stretch in stretches])
    hasty, usual = (
        len(pa.Codec("zstd", level).compress(cells)) for level in (_HASTY_ZSTD, _LEVELS["zstd"])
    )
    return len(cells) > 0 and hasty <= _HASTY_GROWTH * usual


def _dictionary_paid(column: ColumnChunk) -> bool:
    """One that overflowed, or that made numbers no smaller, would waste its time again."""
    meta = column.meta
    used = [s.encoding for s in meta.encoding_stats or [] if s.page_type != Page.DICTIONARY]
    if not any(e in DICTIONARY for e in meta.encodings) or any(e not in DICTIONARY for e in used):
        return False
    if meta.type not in _WIDTHS:
        return True
    # Gaps count as values: once they are filled, a dictionary may well pay for them.
    return meta.uncompressed_size < _WIDTHS[meta.type] * meta.num_values

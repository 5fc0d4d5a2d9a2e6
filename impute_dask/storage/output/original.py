"""Writes the file that a published one was made from."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from impute_dask.retrying import retried
from impute_dask.storage.checksums import Sink, Written, checksum, copy_file
from impute_dask.storage.location import Location
from impute_dask.storage.output.manifest import FileEntry
from impute_dask.storage.output.replay import Block, Replay
from impute_dask.storage.parquet.assembler import Assembler
from impute_dask.storage.parquet.encoding import Unencoded, encode
from impute_dask.storage.parquet.style import Style


def file_problems(folder: Location, path: str, written: Written) -> Iterator[str]:
    if retried((folder / path).stamp) is None:
        yield f"{path} is missing."
        return
    with (folder / path).open() as file:
        if checksum(file) != written["checksum"]:
            yield f"{path} has changed since it was written: its checksum differs."


def write_original(
    output: Location,
    entry: FileEntry,
    source_schema: str | None,
    target: Location,
    without: np.ndarray | None = None,
) -> None:
    """Its values, order and schema. `without` are the positions of rows to leave out."""
    data = f"data/{entry['path']}"
    if without is None and entry["outputs"][data]["checksum"] == entry["source"]["checksum"]:
        copy_file(output / data, target)
        return
    with Replay(output, entry, source_schema) as replay, Sink(target) as sink:
        columns = replay.footer.columns
        styles = dict.fromkeys(columns, Style(dictionary=True))
        for group in replay.data.footer.meta.row_groups[:1]:
            for name, column in replay.data.footer.columns.items():
                like = Style.like(group.columns[column.first_leaf])
                styles[name] = Style(like.codec, like.dictionary)

        def restored(block: Block, stays: np.ndarray, name: str) -> Unencoded:
            array = block.columns[name]
            array = array if stays.all() else _without_unused_levels(array, stays)
            return Unencoded(array, columns[name], styles[name])

        assembler = Assembler(sink, replay.footer)
        for block in replay.blocks():
            positions = np.arange(block.rows.start, block.rows.stop)
            stays = ~np.isin(positions, [] if without is None else without)
            if rows := int(stays.sum()):
                encoded = encode(partial(restored, block, stays), list(columns), rows)
                assembler.add([chunk for chunks in encoded for chunk in chunks], rows)
        assembler.finish()


def _without_unused_levels(array: pa.Array, stays: np.ndarray) -> pa.Array:
    """A categorical's dictionary would keep the values of the rows that go."""
    array = array.filter(stays)
    if not pa.types.is_dictionary(array.type):
        return array
    used = array.indices.drop_null().unique().sort()
    indices = pc.index_in(array.indices, used).cast(array.type.index_type)
    return pa.DictionaryArray.from_arrays(
        indices, array.dictionary.take(used), ordered=array.type.ordered
    )

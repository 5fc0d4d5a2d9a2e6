"""What counts as missing in a stored column: null, NaN, an absent column or a declared sentinel."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyarrow import types

from impute_dask.table.arrays import is_present, set_null
from impute_dask.table.edits import MissingAs
from impute_dask.table.numbers import raw
from impute_dask.table.where import position_among


@dataclass(frozen=True)
class NullifiedColumn:
    array: pa.Array
    """With every missing cell null."""
    missing_masks: dict[str, np.ndarray]
    """For NaN and for each sentinel that occurred, a mask of the cells that held it."""
    ignored: np.ndarray | None = None
    """A mask of the cells that hold an undeclared sentinel. They are null too, but are no gaps."""

    @classmethod
    def of(
        cls, array: pa.Array, sentinels: Sequence[str], undeclared: Sequence[str] = ()
    ) -> "NullifiedColumn":
        masks: dict[str, np.ndarray] = {}
        if types.is_floating(array.type) and (is_nan := np.isnan(raw(array))).any():
            masks[MissingAs.NAN] = is_nan & is_present(array)
        if sentinels:
            which = position_among(array, list(sentinels))
            masks |= {
                MissingAs.SENTINEL + sentinels[i]: which == i for i in np.unique(which[which >= 0])
            }
        ignored = position_among(array, list(undeclared)) >= 0 if undeclared else None
        nulled = [*masks.values(), *([] if ignored is None else [ignored])]
        return cls(set_null(array, np.any(nulled, axis=0)) if nulled else array, masks, ignored)

    def by_cause(self, rows: np.ndarray, otherwise: MissingAs) -> Iterator[tuple[str, np.ndarray]]:
        """What these missing rows held: each `MissingAs` value, with a mask of its rows."""
        rest = np.ones(len(rows), bool)
        for was, mask in self.missing_masks.items():
            rest &= ~(matching := mask[rows])
            yield was, matching
        yield otherwise, rest

"""What counts as missing in a stored column: null, NaN, an absent column or a declared sentinel."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyarrow import types

from impute_dask.table.arrays import is_present, set_null
from impute_dask.table.edits import Was
from impute_dask.table.numbers import raw
from impute_dask.table.where import position_among


@dataclass(frozen=True)
class Cleaned:
    array: pa.Array
    """With every missing cell null."""
    disguises: dict[str, np.ndarray]
    """For each thing other than null that stood in missing cells, a mask of them."""

    @classmethod
    def of(cls, array: pa.Array, sentinels: Sequence[str]) -> "Cleaned":
        disguises: dict[str, np.ndarray] = {}
        if types.is_floating(array.type) and (is_nan := np.isnan(raw(array))).any():
            disguises[Was.NAN] = is_nan & is_present(array)
        if sentinels:
            which = position_among(array, list(sentinels))
            disguises |= {
                Was.SENTINEL + sentinels[i]: which == i for i in np.unique(which[which >= 0])
            }
        return cls(
            set_null(array, np.any(list(disguises.values()), axis=0)) if disguises else array,
            disguises,
        )

    def by_cause(self, rows: np.ndarray, otherwise: Was) -> Iterator[tuple[str, np.ndarray]]:
        """Each thing that stood in these missing rows, with a mask of the rows that had it."""
        rest = np.ones(len(rows), bool)
        for was, mask in self.disguises.items():
            rest &= ~(own := mask[rows])
            yield was, own
        yield otherwise, rest

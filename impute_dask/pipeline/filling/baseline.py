"""The model that new files are compared with, which need not be the one that fills them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from impute_dask.pipeline.editing.sheet import Sheet
from impute_dask.pipeline.fitted.drift import Reference, Seen, nothing_seen
from impute_dask.pipeline.fitted.model import Model
from impute_dask.statistics.structural import BlankGroups
from impute_dask.storage.schemas import is_compatible
from impute_dask.table.arrays import is_present


@dataclass(frozen=True)
class Baseline:
    files: frozenset[str]
    references: Mapping[str, Reference]
    blanks: Mapping[str, list[BlankGroups]]

    @classmethod
    def of(
        cls, model: Model, types: Mapping[str, pa.DataType], files: frozenset[str]
    ) -> "Baseline":
        usable = {
            name
            for name, column in model.columns.items()
            if name in types and is_compatible(types[name], column.type)
        }
        blanks = {
            name: [blank for blank in own if usable.issuperset(blank.by)]
            for name, own in model.blanks_by_column.items()
            if name in usable
        }
        return cls(files, {n: r for n, r in model.references.items() if n in usable}, blanks)

    def observe(self, sheet: Sheet) -> dict[str, Seen]:
        if sheet.raw.path not in self.files:
            return {}
        seen = {name: own.count(sheet.as_read(name)) for name, own in self.references.items()}
        for name, blanks in self.blanks.items():
            gaps = np.flatnonzero(~is_present(sheet.as_read(name)))
            in_blanks = [blank.holds(sheet.cells.all_rows(), gaps) for blank in blanks]
            seen.setdefault(name, nothing_seen())["expected"] = int(np.any(in_blanks, 0).sum())
        return seen

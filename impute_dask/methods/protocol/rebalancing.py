"""Methods that change how many rows each class of the target has."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import Field, ValidationInfo, field_validator

from impute_dask.errors import InputError
from impute_dask.methods.protocol.method import Method
from impute_dask.stats.classes import Classes, NewKeys, cumulative_counts
from impute_dask.stats.data import Data
from impute_dask.table.batch import Batch
from impute_dask.table.edits import AddedRows, Edits
from impute_dask.table.literals import as_text
from impute_dask.table.stored import stored

MAX_ADDED_CELLS = 100_000_000
"""Of one batch: the cells in which its added rows differ from their parents, and the audit's."""
_AUDIT_CELLS = 4


@stored("balance", "classes wanted keys learnt")
class Balance:
    classes: Classes
    target_sizes: np.ndarray
    """The rows that each class is to have."""
    keys: NewKeys | None = None
    fitted_model: Any = None

    @property
    def surplus(self) -> np.ndarray:
        return self.target_sizes - self.classes.sizes


class Rebalancing(Method):
    fills = False
    needs_observed = False
    changes_rows = True
    rebalances = True

    ratio: float = Field(
        1, gt=0, le=1, description="Stop when the smallest class has this share of the largest."
    )

    @field_validator("columns", "where", "indicator")
    @classmethod
    def _whole_table(cls, value: Any, info: ValidationInfo) -> Any:
        if value:
            raise ValueError(f"{cls.name} works on the whole table. Remove `{info.field_name}`")
        return value

    @abstractmethod
    def target_sizes(self, sizes: np.ndarray) -> np.ndarray: ...

    def fit(self, data: Data) -> Balance:
        assert data.target is not None
        classes = Classes.of(data, data.target)
        return Balance(
            classes, self.target_sizes(classes.sizes) if len(classes.sizes) else classes.sizes
        )

    def prepare(self, model: Balance, data: Data) -> Mapping[int, np.ndarray]:
        counts = data.map(model.classes.count, [model.classes.label])
        self.check_size(model, counts)
        return cumulative_counts(counts)

    def check_size(self, model: Balance, counts: Mapping[int, np.ndarray]) -> None:
        """Refuse batches whose class counts would take too much memory."""
        return

    def default_targets(
        self, safe: list[str], removable: list[str], labels: set[str | None]
    ) -> list[str]:
        return []

    def has_work(self, gaps: Mapping[str, Any]) -> bool:
        return True

    def applies_to_new_data(self) -> bool:
        return False

    def inputs(self, data: Data) -> list[str]:
        return [str(data.target)]

    def diagnostics(self, model: Balance) -> dict[str, Any]:
        labels = as_text(model.classes.values).to_pylist()
        counts = zip(labels, model.classes.sizes.tolist(), model.target_sizes.tolist(), strict=True)
        return {"classes": {label: {"before": a, "after": b} for label, a, b in counts}}

    def passes(self, data_rows: int) -> tuple[int, int]:
        return 2, 4


class Adding(Rebalancing):
    """Divides the rows that a class lacks evenly among those it has, which are their parents."""

    def vary(
        self, model: Balance, batch: Batch, added: AddedRows, serials: np.ndarray
    ) -> AddedRows:
        """Make the copies differ from their parents. `serials` numbers all the added rows."""
        return added

    def target_sizes(self, sizes: np.ndarray) -> np.ndarray:
        return np.maximum(sizes, int(sizes.max() * self.ratio))

    def fit(self, data: Data) -> Balance:
        balance = super().fit(data)
        count = int(balance.surplus.sum())
        return replace(balance, keys=NewKeys.of(data, count)) if data.key and count else balance

    def check_size(self, model: Balance, counts: Mapping[int, np.ndarray]) -> None:
        most = max(
            (own @ (model.surplus / model.classes.sizes) for own in counts.values()), default=0
        )
        allowed = MAX_ADDED_CELLS // (len(self.varied_columns(model)) + _AUDIT_CELLS)
        if most > allowed:
            raise InputError(
                f"{self.name} would add {most:,.0f} rows to one batch of the input, and can add "
                f"{allowed:,}. Lower `ratio`, or spread the rare classes over more files."
            )

    def apply(self, model: Balance, batch: Batch, context: np.ndarray) -> Edits:
        surplus = model.surplus
        rows, classes, ranks = model.classes.random_ranks(batch, context, surplus > 0)
        # Of a class of n rows, the one of rank i is the parent of its new rows i, i + n, i + 2n.
        sizes = model.classes.sizes[classes]
        copies = -((ranks - surplus[classes]) // sizes)
        which = np.repeat(np.arange(len(rows)), copies)
        if not len(which):
            return Edits()
        copy = np.arange(len(which)) - (np.cumsum(copies) - copies)[which]
        serials = ((np.cumsum(surplus) - surplus)[classes] + ranks)[which] + copy * sizes[which]
        added = self.vary(model, batch, AddedRows(rows[which]), serials)
        if model.keys is not None:
            added.values[model.keys.column] = model.keys.values(serials)
        return Edits(added_rows=added)

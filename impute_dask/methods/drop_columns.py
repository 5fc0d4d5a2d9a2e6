from typing import ClassVar

from pydantic import Field, field_validator

from impute_dask.methods.protocol import Method
from impute_dask.stats.data import Data
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Edits
from impute_dask.table.where import Where


class DropColumns(Method):
    """Drop the columns that have gaps. They are kept in removed/.

    A column that is mostly missing can still tell much about the rows that have it.
    """

    name = "drop_columns"
    fills = False
    needs_observed = False
    example: ClassVar = {"max_missing": 0.2}

    max_missing: float = Field(
        0, ge=0, lt=1, description="Keep a column with at most this share of its cells missing."
    )

    @field_validator("where")
    @classmethod
    def _whole_columns(cls, where: Where) -> Where:
        if where:
            raise ValueError("a column is dropped from all rows or none. Remove `where`")
        return where

    def default_targets(
        self, safe: list[str], removable: list[str], labels: set[str | None]
    ) -> list[str]:
        return [name for name in removable if name not in labels]

    def fit(self, data: Data) -> list[str]:
        shares = data.missing_shares(data.targets)
        return [name for name, share in shares.items() if share > self.max_missing]

    def apply(self, model: list[str], batch: Batch, context: None) -> Edits:
        return Edits()

    def dropped_columns(self, model: list[str]) -> list[str]:
        return model

    def passes(self, data_rows: int) -> tuple[int, int]:
        return 0, 1

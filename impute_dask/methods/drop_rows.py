import numpy as np
from pydantic import Field

from impute_dask.methods.protocol import Method
from impute_dask.stats.data import Data
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Edits


class DropRows(Method):
    """Drop the rows that have gaps. They are kept in removed/.

    Unless the gaps are completely at random, the rows that remain are a biased sample.
    """

    name = "drop_rows"
    fills = False
    needs_observed = False
    changes_rows = True
    selects_rows = True

    max_missing: float = Field(
        0, ge=0, lt=1, description="Keep a row with at most this share of its columns missing."
    )
    on_new_data: bool = Field(
        False, description="Also drop rows when the saved model is applied to other data."
    )

    def default_targets(
        self, safe: list[str], removable: list[str], labels: set[str | None]
    ) -> list[str]:
        return removable

    def fit(self, data: Data) -> int:
        return len(data.targets)

    def apply(self, model: int, batch: Batch, context: None) -> Edits:
        gaps = np.bincount(np.concatenate(list(batch.gaps.values())))
        return Edits(dropped_rows=np.flatnonzero(gaps / model > self.max_missing))

    def passes(self, data_rows: int) -> tuple[int, int]:
        return 0, 1  # for a sample that shows the selection bias

    def applies_to_new_data(self) -> bool:
        return self.on_new_data

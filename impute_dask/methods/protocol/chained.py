"""Methods that can make draws, by running chained equations with a learner of their own."""

from abc import abstractmethod
from functools import partial
from typing import Any

import numpy as np
from pydantic import Field

from impute_dask.methods.protocol.modelled import TRIAL_ROWS, Modelled
from impute_dask.models.chained.fitting import ChainSettings, fit_chain
from impute_dask.models.constraints.identities import enforce_identities
from impute_dask.models.features import sample_rows
from impute_dask.models.validation import HeldOut
from impute_dask.stats.data import Data
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Fill

_MIN_SPARE_ROWS = 200


class Sampled(Modelled):
    """Fits on a seeded sample, so that its cost does not grow with the dataset."""

    max_rows: int | None = Field(
        None,
        ge=10,
        le=1_000_000,
        description="Learn from a sample of so many rows. Default: some thousands, and fewer the "
        "wider the table is.",
    )

    @abstractmethod
    def plan(self, data: Data) -> ChainSettings:
        """How its chained equations run."""

    def sample_size(self, data: Data, cells: int, least: int, most: int) -> int:
        return self.max_rows or sample_rows(data, cells, least, most)

    def learn(self, data: Data) -> Any:
        return fit_chain(data, self.plan(data))

    def learn_and_try(self, data: Data) -> tuple[Any, dict[str, HeldOut]]:
        """Rows beyond the sample are unseen, unless the fit went on to read them all."""
        plan, columns = self.plan(data), self.read_columns(data)
        if data.rows < plan.rows + _MIN_SPARE_ROWS or plan.donors is None:
            return super().learn_and_try(data)
        model, sample = self.learn(data), data.sample(plan.rows + TRIAL_ROWS // 2, columns)
        is_spare = ~np.isin(sample.ordinals, data.sample(plan.rows, []).ordinals)
        spare = sample.take(np.flatnonzero(is_spare), columns)
        return model, self.probe(partial(self.predict, model), data, spare)

    def predict(self, model: Any, batch: Batch) -> list[Fill]:
        if model is None:
            return []
        return enforce_identities(
            model.identities, model.linear.features, batch, model.fills(batch)
        )

    def describe(self, model: Any) -> dict[str, Any]:
        return model.describe() if model else {}

    def passes(self, data_rows: int) -> tuple[int, int]:
        return 0, 3

    def memory(self, data_rows: int, columns: int) -> int:
        rows = min(data_rows, self.max_rows or 4_000)
        return 200 * 2**20 + 80 * rows * columns


class Chained(Sampled):
    draw: bool = Field(
        False,
        description="Fill with random draws, which keep variances and intervals right, and not "
        "with best guesses. The saved model then holds real values.",
    )
    donors: int = Field(
        5,
        ge=1,
        le=100,
        description="A drawn number is that of one of so many rows with the nearest predictions.",
    )

"""An estimator learns to predict cells from the rest of their row, and validates itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from impute_dask.models import validation
from impute_dask.models.features import Features, sample_rows
from impute_dask.models.validation import HeldOut
from impute_dask.stats.data import Data
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Fill

# Both sizes are empirical: the error is then known to a few percent, at a small part of a fit.
VALIDATION_ROWS = 4_000
_PREDICTED_ROWS = 8_000
_MIN_VALIDATION_ROWS = 10

Validated = tuple[Any, dict[str, HeldOut]]
"""A model and, by column, its predictions of cells that it did not learn from."""


class Estimator(ABC):
    @abstractmethod
    def learn(self, data: Data) -> Any:
        """Fit one model of `data.targets` on `data.predictors`. None if there is no data."""

    def predict(self, model: Any, batch: Batch) -> list[Fill]:
        """Fill the gaps that the model can. The others fall back to the column's statistic."""
        return model.fills(batch) if model else []

    def describe(self, model: Any) -> dict[str, Any]:
        """The model's diagnostics, as JSON values."""
        return model.describe() if model else {}

    def learn_and_validate(self, data: Data, columns: Sequence[str]) -> Validated:
        """Learn, and measure the error by holdout validation: a second model learns from four
        fifths of a small sample and predicts the rest. `columns` are all that `predict` reads."""
        model, sample = self.learn(data), data.sample(VALIDATION_ROWS, columns)
        if len(sample) < _MIN_VALIDATION_ROWS:
            return model, {}
        train, test = validation.split(sample, len(sample) // 5, columns, data.seed)
        second = self.relearn(model, data.of(train, columns))
        return model, predict_hidden(partial(self.predict, second), data, test, columns)

    def relearn(self, model: Any, data: Data) -> Any:
        """The second model of `learn_and_validate`. It may take hyperparameters from the first."""
        return self.learn(data)

    def is_parametric(self) -> bool:
        """Whether it fits regressions with normal errors, which a skewed column would mislead."""
        return False

    def max_passes(self) -> int:
        """How often `learn` may read all rows, beyond the pass that every run makes."""
        return 0

    def working_memory(self, rows: int, columns: int) -> int:
        """The bytes that a worker needs besides its batch."""
        return 0


class SampleSize(NamedTuple):
    """The rows to learn from: as requested, or else as many as hold about `cells` cells."""

    requested: int | None
    cells: int = 1_000_000
    min_rows: int = 4_000
    max_rows: int = 50_000

    def rows(self, data: Data) -> int:
        return self.requested or sample_rows(data, self.cells, self.min_rows, self.max_rows)


@dataclass(frozen=True, kw_only=True)
class SampledEstimator(Estimator):
    """Learns from a seeded sample, so that its cost does not grow with the dataset."""

    sample: SampleSize

    def is_parametric(self) -> bool:
        return True

    def max_passes(self) -> int:
        return 3  # for samples that are larger than the first pass's

    def working_memory(self, rows: int, columns: int) -> int:
        return 200 * 2**20 + 80 * min(rows, self.sample.requested or 4_000) * columns


def target_features(data: Data) -> Features:
    return Features.sampled(data, VALIDATION_ROWS, data.targets)[0]


def predict_hidden(
    predict: Callable[[Batch], list[Fill]],
    data: Data,
    test: Batch,
    columns: Sequence[str],
    max_rows: int = _PREDICTED_ROWS,
) -> dict[str, HeldOut]:
    """Hide cells in at most `max_rows` copies of the `test` rows, and predict them."""
    return validation.probe(predict, test, target_features(data), columns, max_rows, data.seed)

"""The linear model's best guess for each gap: a conditional mean, or the likeliest class."""

from functools import partial

import numpy as np

from impute_dask.learning.features import Features, rows_with
from impute_dask.learning.identities import Identity, derive, find_identities, restore
from impute_dask.learning.linear import Linear, sample_rows
from impute_dask.learning.logistic import Logistic
from impute_dask.statistics.data import Data
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Fill
from impute_dask.table.stored import stored


@stored("best-guess")
class BestGuess:
    linear: Linear
    identities: list[Identity]
    classifiers: dict[int, Logistic]

    @classmethod
    def fit(cls, data: Data, sweeps: int, tolerance: float) -> "BestGuess":
        features, sample = Features.sampled(data, sample_rows(data))
        values = features.matrix(sample)
        # Sweeps of the sample are cheap, so they go further than the passes must.
        linear = Linear.on_sample(features, values, data.seed, sweeps, tolerance / 5)
        if len(sample) < data.rows and len(features):
            linear = linear.refined(data, tolerance)
        categories = [
            j
            for j in features.positions(data.targets)
            if features[j].levels is not None and not np.isnan(values[j]).all()
        ]
        classifiers = data.spread(partial(_classifier, linear, values, data.seed), categories)
        identities = find_identities(linear, values)
        return cls(linear, identities, dict(zip(categories, classifiers, strict=True)))

    def fills(self, batch: Batch) -> list[Fill]:
        features = self.linear.features
        values, gaps = features.evidence(batch)
        return [features[j].fill(gaps[j], a) for j, a in self.answers(values, gaps).items()]

    def answers(self, values: np.ndarray, gaps: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
        """For each feature, its guess at the given rows. `values` is overwritten."""
        if not gaps:
            return {}
        derive(self.identities, values)
        rows, position = rows_with(gaps, values.shape[1])
        completed = self.linear.complete(values, rows)
        bound = {int(j) for identity in self.identities for j in identity.features}
        if bound:
            values = values[:, rows]
            was_gap = np.isnan(values)
            for j in bound:
                values[j, was_gap[j]] = self.linear.number(j, completed, was_gap[j])
            restore(self.identities, values, was_gap)

        answers = {}
        for j, at in ((j, position[wanted]) for j, wanted in gaps.items()):
            if j in self.classifiers:
                answers[j] = self.classifiers[j].predict(completed[at])
            elif j in bound:
                answers[j] = values[j, at]
            elif self.linear.features[j].levels is None:
                answers[j] = self.linear.number(j, completed, at)
        return answers


def _classifier(linear: Linear, values: np.ndarray, seed: int, feature: int) -> Logistic:
    """Train on rows completed without their label, just as the rows to be filled will be."""
    rows = np.random.default_rng(seed).permutation(np.flatnonzero(~np.isnan(values[feature])))
    classes = int(values[feature, rows].max()) + 1
    values = values.take(rows[: Logistic.affordable_rows(len(linear.mean), classes)], axis=1)
    labels = values[feature].astype(np.int64)
    values[~linear.features.predicts] = values[feature] = np.nan
    return Logistic.fit(linear.complete(values, np.arange(len(labels))), labels)

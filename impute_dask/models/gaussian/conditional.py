"""Conditional mean imputation under the normal model, with logistic regression for categories."""

from functools import partial
from typing import Self

import numpy as np

from impute_dask.models.features import Features, rows_with, sample_rows
from impute_dask.models.gaussian.identities import Identity, binds, derive, find_identities, restore
from impute_dask.models.gaussian.joint import JointModel
from impute_dask.models.learners.regression import Logistic
from impute_dask.stats.data import Data
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Fill
from impute_dask.table.stored import stored


@stored("best-guess", "linear identities classifiers")
class ConditionalMeans:
    linear: JointModel
    identities: list[Identity]
    classifiers: dict[int, Logistic]

    @classmethod
    def fit(cls, data: Data, sweeps: int, tolerance: float, rows: int | None = None) -> Self:
        features, sample = Features.sampled(data, rows or sample_rows(data))
        values = features.matrix(sample)
        # Sweeps of the sample are cheap, so they go further than the passes must.
        linear = JointModel.on_sample(features, values, data.seed, sweeps, tolerance / 5)
        if len(sample) < data.rows and len(features):
            linear = linear.fit_all_rows(data, values, tolerance)
        return cls._with_classifiers(linear, values, data)

    def refitted(self, data: Data, sweeps: int, tolerance: float) -> Self:
        """Refit on other rows, which fit in memory. Only the ridge and the start carry over."""
        values = self.linear.features.matrix(data.sample(data.rows, self.linear.features.names))
        linear = self.linear.iterate(values, sweeps, tolerance / 2)
        return self._with_classifiers(linear, values, data)

    @classmethod
    def _with_classifiers(cls, linear: JointModel, values: np.ndarray, data: Data) -> Self:
        features = linear.features
        categories = [
            j
            for j in features.positions(data.targets)
            if features[j].levels is not None and not np.isnan(values[j]).all()
        ]
        classifiers = data.spread(partial(_classifier, linear, values, data.seed), categories)
        identities = find_identities(linear, values, data)
        return cls(linear, identities, dict(zip(categories, classifiers, strict=True)))

    def fills(self, batch: Batch) -> list[Fill]:
        features = self.linear.features
        # In a row without any predictor, the columns' means would break an identity.
        values, gaps = features.predictor_matrix(batch, keep_blank=binds(self.identities, features))
        if not gaps:
            return []
        derive(self.identities, values)
        rows, position = rows_with(gaps, values.shape[1])
        completed, errors = self.linear.complete_with_errors(values, rows)
        tied = {int(j) for identity in self.identities for j in identity.features}
        if tied:
            values = values[:, rows]
            was_gap = np.isnan(values)
            for j in tied:
                values[j, was_gap[j]] = self.linear.number(j, completed, was_gap[j])
            restore(self.identities, values, was_gap)

        fills = []
        for j, gap_rows in gaps.items():
            feature, at = features[j], position[gap_rows]
            if j in self.classifiers:
                guesses, uncertainty = self.classifiers[j].likeliest(completed[at])
            elif feature.levels is None:
                guesses = values[j, at] if j in tied else self.linear.number(j, completed, at)
                uncertainty = self.linear.error(j, errors, at)
            else:
                continue
            fills.append(feature.fill(gap_rows, guesses, uncertainty=uncertainty))
        return fills


def _classifier(linear: JointModel, values: np.ndarray, seed: int, feature: int) -> Logistic:
    """Train on rows completed without their label, just as the rows to be filled will be."""
    rows = np.random.default_rng(seed).permutation(np.flatnonzero(~np.isnan(values[feature])))
    classes = int(values[feature, rows].max()) + 1
    values = values.take(rows[: Logistic.affordable_rows(len(linear.mean), classes)], axis=1)
    labels = values[feature].astype(np.int64)
    values[~linear.features.predicts] = values[feature] = np.nan
    return Logistic.fit(linear.complete(values, np.arange(len(labels))), labels)

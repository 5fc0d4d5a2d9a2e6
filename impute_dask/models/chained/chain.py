"""A fitted chain of equations, one for each column, and how it fills rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from impute_dask.models.features import Features, rows_with
from impute_dask.models.gaussian.identities import (
    Identity,
    binds,
    derive,
    enforce_identities,
    named,
    restore,
)
from impute_dask.models.gaussian.joint import JointModel
from impute_dask.models.learners.base import FittedLearner
from impute_dask.models.learners.regression import LinearRegression
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Fill
from impute_dask.table.stored import stored
from impute_dask.threads import blocks, thread_map

MAX_CLASSES = 64
"""Rarer classes are predicted as one, and a draw of that picks among them by their frequency."""
_MAX_SWEEPS_OF_DRAWS, _MAX_SWEEPS_OF_MEANS = 5, 3
"""Over new rows. Few are needed, since the joint model's start is near the chain's limit."""
_CELLS_AT_ONCE = 1_000_000

Random = Callable[[int], np.ndarray]
"""A uniform number for each row. Each argument gives an independent stream."""
Uniform = Callable[..., np.ndarray]
"""As `Batch.uniform`."""


class Predictions(NamedTuple):
    values: np.ndarray
    probabilities: np.ndarray | None = None
    donors: np.ndarray | None = None


@stored("donor-pool", "guesses values ordinals size")
class MatchingPool:
    """The donors of predictive mean matching (Little, 1988): a bootstrap sample of observed cells.

    Imputations that shared one pool would share its sampling error, and pooled intervals would be
    far too narrow.
    """

    predictions: np.ndarray
    """In ascending order."""
    values: np.ndarray
    ordinals: np.ndarray
    size: int

    def match(self, predictions: np.ndarray, random: Random) -> Predictions:
        """For each prediction, one of the `size` donors whose own predictions are nearest."""
        pool, size = self.predictions, min(self.size, len(self.predictions))
        # The window moves on by one donor each time a prediction passes the middle of two ends.
        first = np.searchsorted(pool[:-size] / 2 + pool[size:] / 2, predictions.astype(np.float32))
        chosen = first + (random(0) * size).astype(np.int64)
        # Donors with the same prediction are equally near, however many they are.
        low, high = (np.searchsorted(pool, pool[chosen], side) for side in ("left", "right"))
        chosen = low + (random(1) * (high - low)).astype(np.int64)
        return Predictions(self.values[chosen], donors=self.ordinals[chosen, None])


@stored("equation", "feature inputs predictor pool rare own_error")
class Equation:
    """One column's conditional model."""

    feature: int
    inputs: np.ndarray
    model: FittedLearner
    pool: MatchingPool | None
    rare: np.ndarray
    """The codes of the observed cells whose classes are predicted as one."""
    training_error: float | None
    """The RMSE or the share of wrong classes; for a forest, out of bag."""

    def predict(self, features: Features, inputs: np.ndarray, random: Random | None) -> Predictions:
        """Point predictions, or with `random` draws, in natural units or level codes."""
        feature, predicted = features[self.feature], self.model.predict(inputs)
        if feature.levels is not None:
            return self._classes(predicted, random)
        if random is not None and self.pool is not None:
            return self.pool.match(predicted[:, 0], random)
        if random is not None and isinstance(self.model, LinearRegression):
            predicted = predicted + self.model.noise * standard_normal(random)[:, None]
        return Predictions(feature.natural(predicted[:, 0]))

    def _classes(self, shares: np.ndarray, random: Random | None) -> Predictions:
        if random is None:
            chosen = shares[:, :MAX_CLASSES].argmax(axis=1)
        else:
            totals = np.cumsum(shares, axis=1)
            chosen = np.sum(totals < random(0)[:, None] * totals[:, -1:], axis=1)
        probabilities, codes = shares[np.arange(len(shares)), chosen], chosen.astype(float)
        if random is not None and (is_rare := chosen == MAX_CLASSES).any() and len(self.rare):
            codes[is_rare] = self.rare[(random(1)[is_rare] * len(self.rare)).astype(np.int64)]
            sizes = np.bincount(self.rare.astype(np.int64))
            probabilities[is_rare] *= sizes[codes[is_rare].astype(np.int64)] / len(self.rare)
        return Predictions(codes, probabilities)


@stored("chain", "linear identities equations is_draw is_chained moments sweeps passes")
class Chain:
    joint: JointModel
    """Gives the chain its starting values."""
    identities: list[Identity]
    equations: dict[int, Equation]
    is_draw: bool
    is_chained: bool
    moments: dict[str, list[list[float]]]
    """By column and sweep, the mean and the variance of the sample's fills."""
    sweeps: int = 0
    passes: int = 0

    def fills(self, batch: Batch) -> list[Fill]:
        features = self.joint.features
        # A row with no predictor still needs a draw: its mean would shrink the variance.
        # Each column's own mean would also break an identity.
        fills_empty_rows = self.is_draw or binds(self.identities, features)
        values, gaps = features.predictor_matrix(batch, keep_blank=fills_empty_rows)
        gaps = {j: rows for j, rows in gaps.items() if j in self.equations}
        incomplete = rows_with(gaps, len(batch))[0]
        is_target = np.zeros(values.shape, bool)
        for j, rows in gaps.items():
            is_target[j, rows] = True

        def fill(part: slice) -> list[Fill]:
            rows = incomplete[part]

            def uniform(at: np.ndarray, *purpose: object, sweep: int = -1) -> np.ndarray:
                return batch.uniform(rows[at], sweep, *purpose)

            targets, fills = is_target[:, rows], []
            state, uncertainty, donors = self.complete(values.take(rows, axis=1), targets, uniform)
            for j in gaps:
                at = np.flatnonzero(targets[j])
                matched = donors[j, at, None] if self.equations[j].pool else None
                column = features[j].fill(rows[at], state[j, at], matched, uncertainty[j, at])
                fills.append(replace(column, is_draw=self.is_draw))
            return fills

        fills = [fill for part in thread_map(fill, self.blocks(len(incomplete))) for fill in part]
        return enforce_identities(self.identities, features, batch, fills)

    def describe(self) -> dict[str, Any]:
        equations = self.equations.values()
        real = [len(e.pool.values) if e.pool else e.model.real_rows() for e in equations]
        return {
            "sweeps": self.sweeps,
            "passes": self.passes,
            "identities": named(self.identities, self.joint.features),
            "chains": {
                name: {"mean": [m for m, _ in trace], "variance": [v for _, v in trace]}
                for name, trace in self.moments.items()
            },
        } | ({"holds_real_rows": max(real)} if any(real) else {})

    def blocks(self, rows: int) -> list[slice]:
        return blocks(rows, max(_CELLS_AT_ONCE // len(self.joint.mean), 1024))

    def start(self, values: np.ndarray, uniform: Uniform) -> tuple[np.ndarray, np.ndarray]:
        """The matrix as the joint model completes it, and that model's standard errors."""
        joint, features = self.joint, self.joint.features
        state = np.where(features.predicts[:, None], values, np.nan)
        gaps = {j: np.flatnonzero(np.isnan(cells)) for j, cells in enumerate(state)}
        noise = np.zeros((state.shape[1], len(joint.mean))) if self.is_draw else None
        for j, at in gaps.items():
            if noise is not None and features[j].levels is None:
                random = partial(uniform, at, features[j].name)
                noise[at, joint.spans[j].start] = standard_normal(random)
        completed, errors = joint.complete_with_errors(state, np.arange(state.shape[1]), noise)
        uncertainty = np.zeros(state.shape)
        for j, at in gaps.items():
            if features[j].levels is None:
                state[j, at] = joint.number(j, completed, at)
                uncertainty[j, at] = joint.error(j, errors, at)
            else:
                state[j, at] = joint.shares(j, completed, at).argmax(axis=1)
            if not self.is_chained:
                state[j, at] = features[j].center
        return state, uncertainty

    def sweep(
        self, state: np.ndarray, is_gap: np.ndarray, uniform: Uniform
    ) -> dict[int, tuple[np.ndarray, Predictions]]:
        """Refill the gaps in place, one column after another, as a Gibbs sampler does."""
        features, predictions = self.joint.features, {}
        given = state if self.is_chained else state.copy()
        for j, equation in self.equations.items():
            if len(at := np.flatnonzero(is_gap[j])):
                random = partial(uniform, at, features[j].name) if self.is_draw else None
                inputs = standardized(features, equation.inputs, given, at)
                predictions[j] = at, equation.predict(features, inputs, random)
                state[j, at] = predictions[j][1].values
        restore(self.identities, state, is_gap)
        return predictions

    def complete(
        self, values: np.ndarray, is_target: np.ndarray, uniform: Uniform
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Run the fitted equations over new rows. Gives the values, uncertainties and donors."""
        derive(self.identities, values)
        is_gap = np.isnan(values) & (self.joint.features.predicts[:, None] | is_target)
        state, uncertainty = self.start(values, uniform)
        state = np.where(np.isnan(values), state, values)
        # A row's only gap does not depend on earlier sweeps.
        is_one_of_many = is_gap & (is_gap.sum(axis=0) > 1)
        max_sweeps = _MAX_SWEEPS_OF_DRAWS if self.is_draw else _MAX_SWEEPS_OF_MEANS
        for sweep in range(1, min(self.sweeps, max_sweeps)):
            self.sweep(state, is_one_of_many, partial(uniform, sweep=sweep))
        donors = np.full(state.shape, -1)
        for j, (at, last) in self.sweep(state, is_gap, partial(uniform, sweep=0)).items():
            if last.probabilities is not None:
                uncertainty[j, at] = last.probabilities
            if last.donors is not None:
                donors[j, at] = np.where(state[j, at] == last.values, last.donors[:, 0], -1)
        return state, uncertainty, donors


def standard_normal(random: Random) -> np.ndarray:
    """The Box-Muller transform."""
    return np.sqrt(-2 * np.log(random(0))) * np.cos(2 * np.pi * random(1))


def standardized(
    features: Features, inputs: np.ndarray, state: np.ndarray, rows: np.ndarray | None = None
) -> np.ndarray:
    """An equation's inputs, from a matrix in natural units."""
    cells = np.empty((len(inputs), state.shape[1] if rows is None else len(rows)))
    for j, out in zip(inputs, cells, strict=True):
        np.subtract(state[j] if rows is None else state[j].take(rows), features.centers[j], out=out)
    cells /= features.scales[inputs, None]
    return cells.T

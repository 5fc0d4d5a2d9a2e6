"""Fits a chain: every column's equation on the completed sample, then its gaps again, in sweeps.

The fits of one sweep do not depend on each other, so each is a task of its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from impute_dask.models.chained.chain import MAX_CLASSES, Chain, Equation, standardized
from impute_dask.models.chained.samplers import (
    Matching,
    Sampler,
    bootstrap_noise,
    uniform_by_ordinal,
)
from impute_dask.models.estimator import (
    VALIDATION_ROWS,
    SampledEstimator,
    Validated,
    predict_hidden,
)
from impute_dask.models.features import Feature, Features, indicator_widths
from impute_dask.models.gaussian.identities import Identity, derive, find_identities
from impute_dask.models.gaussian.joint import JointModel
from impute_dask.models.learners.base import Learner, TrainingSet
from impute_dask.models.learners.regression import fit_regression
from impute_dask.stats.data import Data
from impute_dask.table.hashing import seed_of

# These four are rules of thumb against overfitting and for speed.
_MAX_INPUTS = 64
_MAX_DIMENSIONS = 160
_ROWS_PER_DIMENSION = 3
_MIN_ROWS = 8
"""With fewer, any learner gives way to a regression."""
_STALLED = 0.9
_MIN_SPARE_ROWS = 200
_MIN_CELLS_FOR_TASKS = 20_000
"""On fewer, a regression takes less time than handing it to a worker."""


@dataclass(frozen=True, kw_only=True)
class ChainedEquations(SampledEstimator):
    learner: Callable[[Feature], Learner]
    """Chooses the learner of each column."""
    sweeps: int
    sampler: Sampler | None = None
    """How numbers are drawn. With one, equations learn from draws even if the fills are none:
    point predictions lie closer to the other columns than real values do."""
    draw: bool = False
    stops_early: bool = False
    """After Stekhoven and Buehlmann (2012): end before the first sweep that moves the fills nearly
    as much as the one before it, among both numbers and categories. What is left is noise."""
    is_chained: bool = True
    """False: every equation sees the other gaps at their mean or mode, and never a fill."""

    def learn(self, data: Data) -> Chain | None:
        features, sample = Features.sampled(data, self.sample.rows(data))
        values = features.matrix(sample)
        if np.isnan(values).all():
            return None
        joint = JointModel.on_sample(features, values, data.seed, sweeps=15, tolerance=0.01)
        identities = _pivoted(find_identities(joint, values, data), values)
        derive(identities, values)
        chain = Chain(joint, identities, {}, self.sampler is not None, self.is_chained, {})
        chain = self._iterate(chain, values, sample.ordinals, data)
        if self.draw and self.sampler:
            return self.sampler.refine(chain, data) if len(sample) < data.rows else chain
        # Point predictions need no real values.
        equations = {j: replace(e, pool=None, rare=e.rare[:0]) for j, e in chain.equations.items()}
        return replace(chain, equations=equations, is_draw=False)

    def learn_and_validate(self, data: Data, columns: Sequence[str]) -> Validated:
        """Rows beyond the sample are a test set, unless the fit goes on to read them all."""
        rows = self.sample.rows(data)
        if data.rows < rows + _MIN_SPARE_ROWS or (self.sampler and self.sampler.max_passes):
            return super().learn_and_validate(data, columns)
        model, larger = self.learn(data), data.sample(rows + VALIDATION_ROWS // 2, columns)
        is_spare = ~np.isin(larger.ordinals, data.sample(rows, []).ordinals)
        test = larger.take(np.flatnonzero(is_spare), columns)
        return model, predict_hidden(partial(self.predict, model), data, test, columns)

    def is_parametric(self) -> bool:
        """A matched donor's value must come back exactly, and needs no other scale."""
        return not (self.draw and isinstance(self.sampler, Matching))

    def max_passes(self) -> int:
        return super().max_passes() + (self.sampler.max_passes if self.sampler else 0)

    def _iterate(self, chain: Chain, values: np.ndarray, ordinals: np.ndarray, data: Data) -> Chain:
        features, is_gap = chain.joint.features, np.isnan(values)
        uniform = uniform_by_ordinal(ordinals, data.seed, "sample")
        state = np.where(is_gap, chain.start(values, uniform)[0], values)

        def equations(sweep: int, targets: list[int]) -> dict[int, Equation]:
            fit = partial(self._equation, start, state, is_gap, ordinals, data.seed, sweep)
            is_linear = all(self.learner(features[j]) is fit_regression for j in targets)
            spread: Any = map if is_linear and values.size < _MIN_CELLS_FOR_TASKS else data.spread
            return dict(zip(targets, spread(fit, targets), strict=True))

        observed = np.flatnonzero(~is_gap.all(axis=1)).tolist()
        # The columns with the fewest gaps go first, as their fills are the safest to build on.
        incomplete = sorted((j for j in observed if is_gap[j].any()), key=lambda j: is_gap[j].sum())
        needs_sweeps = self.draw or (len(incomplete) > 1 and self.is_chained)
        start, change = chain, np.full(2, np.inf)
        for sweep in range(self.sweeps if needs_sweeps else 1):
            candidate = replace(chain, equations=equations(sweep, incomplete), sweeps=sweep + 1)
            filled = state.copy()
            candidate.sweep(filled, is_gap, partial(uniform, sweep=sweep))
            previous, change = change, _change(features, state, filled, is_gap)
            if self.stops_early and (change >= _STALLED * previous).all():
                break
            chain = candidate
            _record_moments(chain, filled, is_gap)
            state = filled if self.is_chained else state
        # New data may have gaps where the sample had none.
        chain.equations.update(equations(0, [j for j in observed if j not in chain.equations]))
        return chain

    def _equation(
        self,
        chain: Chain,
        state: np.ndarray,
        is_gap: np.ndarray,
        ordinals: np.ndarray,
        seed: int,
        sweep: int,
        j: int,
    ) -> Equation:
        """Fit feature j on the completed rows that observed it."""
        features, feature, rows = chain.joint.features, chain.joint.features[j], ~is_gap[j]
        state, ordinals = state[:, rows], ordinals[rows]
        values, inputs = state[j], _choose_inputs(chain, j, len(ordinals))
        outcome, classes, rare = feature.standard(values), 0, values[:0]
        if feature.levels is not None:
            outcome, rare = np.minimum(values, MAX_CLASSES), values[values >= MAX_CLASSES]
            classes = max(int(outcome.max()) + 1, 2)
        training = TrainingSet(
            standardized(features, inputs, state),
            features.level_counts[inputs],
            outcome,
            classes,
            bootstrap_noise(ordinals, seed, sweep) if self.draw else None,
            np.random.default_rng(seed_of(seed, sweep, feature.name)),
        )
        is_learnable = len(values) >= _MIN_ROWS and len(inputs)
        is_learnable = is_learnable and np.ptp(outcome[training.counts > 0])
        model, predictions = (self.learner(feature) if is_learnable else fit_regression)(training)

        pool = error = None
        if len(errors := (predictions - outcome)[~np.isnan(predictions)]):
            rmse = np.sqrt(np.mean(errors**2)) * feature.scale
            error = float(np.mean(errors != 0) if classes else rmse)
        if self.sampler and not classes:
            pool = self.sampler.pool(predictions, values, ordinals, training.counts)
        return Equation(j, inputs, model, pool, rare, error)


def by_kind(numbers: Learner, categories: Learner | None = None) -> Callable[[Feature], Learner]:
    """One learner for numbers and another, or the same, for categories."""
    return lambda feature: numbers if feature.levels is None else categories or numbers


def _choose_inputs(chain: Chain, j: int, rows: int) -> np.ndarray:
    """The most related features, as many as so many rows can support."""
    candidates = chain.joint.related[j]
    if chain.is_draw:
        # Given all its other terms a column has no noise left, and its draws would never move.
        pivots = [identity.features[0] for identity in chain.identities]
        candidates = candidates[~np.isin(candidates, pivots)]
    dimensions = np.clip(rows // _ROWS_PER_DIMENSION, min(rows - 2, 3), _MAX_DIMENSIONS)
    is_taken = (
        np.cumsum(indicator_widths(chain.joint.features.level_counts[candidates])) <= dimensions
    )
    is_taken[:1] = rows > 2
    return candidates[is_taken][:_MAX_INPUTS]


def _record_moments(chain: Chain, state: np.ndarray, is_gap: np.ndarray) -> None:
    for j in chain.equations:
        feature, fills = chain.joint.features[j], state[j, is_gap[j]]
        standard = feature.standard(fills) if feature.levels is None else fills == 0
        with np.errstate(over="ignore"):
            moments = feature.natural(standard.mean()), standard.var() * np.square(feature.scale)
        rounded = [float(f"{moment:.6g}") for moment in np.nan_to_num(moments)]
        chain.moments.setdefault(feature.name, []).append(rounded)


def _pivoted(identities: list[Identity], values: np.ndarray) -> list[Identity]:
    """Put first in each identity the term to derive: that with the most gaps, if it is free."""
    gaps, pivoted = np.isnan(values).sum(axis=1), []
    for identity in identities:
        order = np.lexsort((identity.features, -gaps[identity.features]))
        features, weights = identity.features[order], identity.weights[order]
        pivoted.append(replace(identity, features=features, weights=weights))
        gaps[features[0]] = -1
    return pivoted


def _change(
    features: Features, before: np.ndarray, after: np.ndarray, is_gap: np.ndarray
) -> np.ndarray:
    """How far a sweep moved the numbers, and how many classes it changed."""
    steps, is_category = np.where(is_gap, after - before, 0), features.is_category
    squares = (steps[~is_category] / features.scales[~is_category, None]) ** 2
    return np.array([squares.sum(), np.count_nonzero(steps[is_category])])

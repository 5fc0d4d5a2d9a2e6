"""One column's model in a chain, and how its predictions become fills or draws.

A fitted chain, and how it fills rows: from the linear model's start, column after column.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from impute_dask.models.constraints.identities import Identity, binds, derive, named, restore
from impute_dask.models.features import Features, rows_with
from impute_dask.models.gaussian.joint import JointModel
from impute_dask.models.learners.base import FittedLearner, Learner, TrainingSet, widths
from impute_dask.models.learners.regression import LinearRegression, fit_regression
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Fill
from impute_dask.table.stored import stored
from impute_dask.threads import blocks, thread_map

_MAX_CLASSES = 64
"""Rarer classes are predicted as one, and a draw of that picks among them by their frequency."""
_MAX_INPUTS = 64
_MAX_DIMENSIONS = 160
_ROWS_PER_DIMENSION = 3
_MIN_ROWS = 8
"""With fewer, any learner gives way to a regression."""

Random = Callable[[int], np.ndarray]
"""A uniform number for each row. Each argument gives numbers of its own."""


def normal(random: Random) -> np.ndarray:
    """By Box and Muller's transform."""
    return np.sqrt(-2 * np.log(random(0))) * np.cos(2 * np.pi * random(1))


class Predictions(NamedTuple):
    values: np.ndarray
    probabilities: np.ndarray | None = None
    donors: np.ndarray | None = None


@stored("donor-pool", "guesses values ordinals size")
class MatchingPool:
    """Predictive mean matching (Little, 1988), among a bootstrap sample of the observed cells.

    Imputations that shared their donors would share those donors' luck, and intervals would be
    far too narrow.
    """

    guesses: np.ndarray
    """In ascending order."""
    values: np.ndarray
    ordinals: np.ndarray
    size: int

    def match(self, guesses: np.ndarray, random: Random) -> Predictions:
        """For each guess, one of the `size` donors whose own guesses are nearest."""
        pool, guesses = self.guesses, guesses.astype(np.float32)
        size = min(self.size, len(pool))
        # The window moves on by one donor each time a guess passes the middle of two ends.
        first = np.searchsorted(pool[:-size] / 2 + pool[size:] / 2, guesses)
        chosen = first + (random(0) * size).astype(np.int64)
        # All donors with the same guess are equally near, however many they are.
        low, high = (np.searchsorted(pool, pool[chosen], side) for side in ("left", "right"))
        chosen = low + (random(1) * (high - low)).astype(np.int64)
        return Predictions(self.values[chosen], donors=self.ordinals[chosen, None])


@stored("equation", "feature inputs predictor pool rare own_error")
class Equation:
    feature: int
    inputs: np.ndarray
    predictor: FittedLearner
    pool: MatchingPool | None
    rare: np.ndarray
    """The codes of the observed cells whose classes are predicted as one."""
    own_error: float | None
    """Of the learner's guesses for its own rows: the RMSE, or the share of wrong classes."""

    @classmethod
    def fit(
        cls,
        features: Features,
        j: int,
        candidates: np.ndarray,
        state: np.ndarray,
        ordinals: np.ndarray,
        learner: Learner,
        donors: int | None,
        bootstrap_noise: np.ndarray | None,
        rng: np.random.Generator,
    ) -> "Equation":
        """`state` has the completed rows that observed feature j. A pool is made for `donors`."""
        rows, values = state.shape[1], state[j]
        levels = features.level_counts[candidates]
        room = np.clip(rows // _ROWS_PER_DIMENSION, min(rows - 2, 3), _MAX_DIMENSIONS)
        is_taken = np.cumsum(widths(levels)) <= room
        is_taken[:1] = rows > 2
        inputs, levels = (part[is_taken][:_MAX_INPUTS] for part in (candidates, levels))

        outcome, classes, rare = features[j].standard(values), 0, values[:0]
        if features[j].levels is not None:
            outcome, rare = np.minimum(values, _MAX_CLASSES), values[values >= _MAX_CLASSES]
            classes = max(int(outcome.max()) + 1, 2)
        training = TrainingSet(
            gathered(features, inputs, state), levels, outcome, classes, bootstrap_noise, rng
        )
        counts = training.counts
        is_plain = rows < _MIN_ROWS or not len(inputs) or not np.ptp(outcome[counts > 0])
        predictor, guesses = (fit_regression if is_plain else learner)(training)

        pool, error, known = None, None, np.flatnonzero(guesses == guesses)
        if len(known):
            misses = (guesses - outcome)[known]
            error = float(
                np.mean(misses != 0) if classes else np.sqrt(np.mean(misses**2)) * features[j].scale
            )
        if donors and not classes and counts[known].any():
            known, guesses = np.repeat(known, counts[known]), guesses.astype(np.float32)
            known = known[np.argsort(guesses[known], kind="stable")]
            pool = MatchingPool(guesses[known], values[known], ordinals[known], donors)
        return cls(j, inputs, predictor, pool, rare, error)

    def answer(self, features: Features, inputs: np.ndarray, random: Random | None) -> Predictions:
        """The best guesses, or with `random` the draws, in natural units or level codes."""
        feature, found = features[self.feature], self.predictor.predict(inputs)
        if feature.levels is not None:
            return self._classes(found, random)
        if random is not None and self.pool is not None:
            return self.pool.match(found[:, 0], random)
        if random is not None and isinstance(self.predictor, LinearRegression):
            found = found + self.predictor.noise * normal(random)[:, None]
        return Predictions(feature.natural(found[:, 0]))

    def _classes(self, shares: np.ndarray, random: Random | None) -> Predictions:
        if random is None:
            chosen = shares[:, :_MAX_CLASSES].argmax(axis=1)
        else:
            totals = np.cumsum(shares, axis=1)
            chosen = np.sum(totals < random(0)[:, None] * totals[:, -1:], axis=1)
        probabilities, codes = shares[np.arange(len(shares)), chosen], chosen.astype(float)
        if random is not None and (is_rare := chosen == _MAX_CLASSES).any() and len(self.rare):
            codes[is_rare] = self.rare[(random(1)[is_rare] * len(self.rare)).astype(np.int64)]
            sizes = np.bincount(self.rare.astype(np.int64))
            probabilities[is_rare] *= sizes[codes[is_rare].astype(np.int64)] / len(self.rare)
        return Predictions(codes, probabilities)


def gathered(
    features: Features, inputs: np.ndarray, state: np.ndarray, rows: np.ndarray | None = None
) -> np.ndarray:
    """A predictor's inputs, from a matrix in natural units."""
    cells = np.empty((len(inputs), state.shape[1] if rows is None else len(rows)))
    for j, out in zip(inputs, cells, strict=True):
        np.subtract(state[j] if rows is None else state[j].take(rows), features.centers[j], out=out)
    cells /= features.scales[inputs, None]
    return cells.T


_MAX_DRAWING_SWEEPS, _MAX_GUESSING_SWEEPS = 5, 3
"""Over new rows. Guesses start near their end, at the linear model's."""
_CELLS_AT_ONCE = 1_000_000

Uniform = Callable[..., np.ndarray]
"""As `Batch.uniform`."""


@stored("chain", "linear identities equations is_draw is_chained moments sweeps passes")
class Chain:
    linear: JointModel
    """Gives the chain its start, which leaves few sweeps to do."""
    identities: list[Identity]
    equations: dict[int, Equation]
    is_draw: bool
    is_chained: bool
    moments: dict[str, list[list[float]]]
    """By column and sweep, the mean and the variance of the sample's fills."""
    sweeps: int = 0
    passes: int = 0

    def fills(self, batch: Batch) -> list[Fill]:
        features = self.linear.features
        # A row with nothing to go on still needs a draw: its mean would shrink the variance.
        # Each column's own mean would also break an identity.
        values, gaps = features.evidence(
            batch, keep_blank=self.is_draw or binds(self.identities, features)
        )
        gaps = {j: wanted for j, wanted in gaps.items() if j in self.equations}
        rows = rows_with(gaps, len(batch))[0]
        is_wanted = np.zeros(values.shape, bool)
        for j, wanted in gaps.items():
            is_wanted[j, wanted] = True

        def fill(part: slice) -> list[Fill]:
            own = rows[part]

            def uniform(at: np.ndarray, *purpose: object, sweep: int = -1) -> np.ndarray:
                return batch.uniform(own[at], sweep, *purpose)

            wanted = is_wanted[:, own]
            state, uncertainty, donors = self.complete(values.take(own, axis=1), wanted, uniform)
            fills = []
            for j in gaps:
                at = np.flatnonzero(wanted[j])
                lent = donors[j, at, None] if self.equations[j].pool else None
                made = features[j].fill(own[at], state[j, at], lent, uncertainty[j, at])
                fills.append(replace(made, is_draw=self.is_draw))
            return fills

        return [fill for fills in thread_map(fill, self.parts(len(rows))) for fill in fills]

    def describe(self) -> dict[str, Any]:
        equations = self.equations.values()
        real = [len(e.pool.values) if e.pool else e.predictor.real_rows() for e in equations]
        return {
            "sweeps": self.sweeps,
            "passes": self.passes,
            "identities": named(self.identities, self.linear.features),
            "chains": {
                name: {"mean": [m for m, _ in trace], "variance": [v for _, v in trace]}
                for name, trace in self.moments.items()
            },
        } | ({"holds_real_rows": max(real)} if any(real) else {})

    def parts(self, rows: int) -> list[slice]:
        return blocks(rows, max(_CELLS_AT_ONCE // len(self.linear.mean), 1024))

    def start(self, values: np.ndarray, uniform: Uniform) -> tuple[np.ndarray, np.ndarray]:
        """The matrix completed by the linear model, and that model's standard errors."""
        linear, features = self.linear, self.linear.features
        state = np.where(features.predicts[:, None], values, np.nan)
        gaps = {j: np.flatnonzero(np.isnan(cells)) for j, cells in enumerate(state)}
        noise = np.zeros((state.shape[1], len(linear.mean))) if self.is_draw else None
        for j, at in gaps.items():
            if noise is not None and features[j].levels is None:
                noise[at, linear.spans[j].start] = normal(partial(uniform, at, features[j].name))
        completed, errors = linear.complete_with_errors(state, np.arange(state.shape[1]), noise)
        uncertainty = np.zeros(state.shape)
        for j, at in gaps.items():
            feature = features[j]
            if feature.levels is None:
                state[j, at] = linear.number(j, completed, at)
                uncertainty[j, at] = linear.error(j, errors, at)
            else:
                state[j, at] = linear.shares(j, completed, at).argmax(axis=1)
            if not self.is_chained:
                state[j, at] = feature.center
        return state, uncertainty

    def sweep(
        self, state: np.ndarray, is_gap: np.ndarray, uniform: Uniform
    ) -> dict[int, tuple[np.ndarray, Predictions]]:
        """Refill the gaps in place, one column after another."""
        features, found = self.linear.features, {}
        seen = state if self.is_chained else state.copy()
        for j, equation in self.equations.items():
            if len(at := np.flatnonzero(is_gap[j])):
                random = partial(uniform, at, features[j].name) if self.is_draw else None
                answers = equation.answer(
                    features, gathered(features, equation.inputs, seen, at), random
                )
                state[j, at], found[j] = answers.values, (at, answers)
        restore(self.identities, state, is_gap)
        return found

    def complete(
        self, values: np.ndarray, is_wanted: np.ndarray, uniform: Uniform
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Run the fitted equations over new rows. Gives the values, uncertainties and donors."""
        derive(self.identities, values)
        is_gap = np.isnan(values) & (self.linear.features.predicts[:, None] | is_wanted)
        state, uncertainty = self.start(values, uniform)
        state = np.where(np.isnan(values), state, values)
        # A row's only gap does not depend on earlier sweeps.
        is_entangled = is_gap & (is_gap.sum(axis=0) > 1)
        most = _MAX_DRAWING_SWEEPS if self.is_draw else _MAX_GUESSING_SWEEPS
        for sweep in range(1, min(self.sweeps, most)):
            self.sweep(state, is_entangled, partial(uniform, sweep=sweep))
        donors = np.full(state.shape, -1)
        for j, (at, answers) in self.sweep(state, is_gap, partial(uniform, sweep=0)).items():
            if answers.probabilities is not None:
                uncertainty[j, at] = answers.probabilities
            if answers.donors is not None:
                donors[j, at] = np.where(state[j, at] == answers.values, answers.donors[:, 0], -1)
        return state, uncertainty, donors

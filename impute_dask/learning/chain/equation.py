"""One column's model in a chain, and how its predictions become fills or draws."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from impute_dask.learning.chain.lesson import Learner, Lesson, Predictor, widths
from impute_dask.learning.chain.regressions import Line, regress
from impute_dask.learning.features import Features
from impute_dask.table.stored import stored

_MOST_CLASSES = 64
"""Rarer classes are predicted as one, and a draw of that picks among them by their frequency."""
_MOST_INPUTS = 64
_MOST_DIMENSIONS = 160
_ROWS_A_DIMENSION = 3
_LEAST_ROWS = 8
"""With fewer, any learner gives way to a regression."""

Random = Callable[[int], np.ndarray]
"""A uniform number for each row. Each argument gives numbers of its own."""


def normal(random: Random) -> np.ndarray:
    """By Box and Muller's transform."""
    return np.sqrt(-2 * np.log(random(0))) * np.cos(2 * np.pi * random(1))


class Answers(NamedTuple):
    values: np.ndarray
    probabilities: np.ndarray | None = None
    donors: np.ndarray | None = None


@stored("donor-pool")
class Pool:
    """Predictive mean matching (Little, 1988), among a bootstrap sample of the observed cells.

    Imputations that shared their donors would share those donors' luck, and intervals would be
    far too narrow.
    """

    guesses: np.ndarray
    """In ascending order."""
    values: np.ndarray
    ordinals: np.ndarray
    size: int

    def match(self, guesses: np.ndarray, random: Random) -> Answers:
        """For each guess, one of the `size` donors whose own guesses are nearest."""
        pool, guesses = self.guesses, guesses.astype(np.float32)
        size = min(self.size, len(pool))
        # The window moves on by one donor each time a guess passes the middle of two ends.
        first = np.searchsorted(pool[:-size] / 2 + pool[size:] / 2, guesses)
        chosen = first + (random(0) * size).astype(np.int64)
        # All donors with the same guess are equally near, however many they are.
        low, high = (np.searchsorted(pool, pool[chosen], side) for side in ("left", "right"))
        chosen = low + (random(1) * (high - low)).astype(np.int64)
        return Answers(self.values[chosen], donors=self.ordinals[chosen, None])


@stored("equation")
class Equation:
    feature: int
    inputs: np.ndarray
    predictor: Predictor
    pool: Pool | None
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
        luck: np.ndarray | None,
        rng: np.random.Generator,
    ) -> "Equation":
        """`state` has the completed rows that observed feature j. A pool is made for `donors`."""
        rows, values = state.shape[1], state[j]
        levels = features.level_counts[candidates]
        room = np.clip(rows // _ROWS_A_DIMENSION, min(rows - 2, 3), _MOST_DIMENSIONS)
        is_taken = np.cumsum(widths(levels)) <= room
        is_taken[:1] = rows > 2
        inputs, levels = (part[is_taken][:_MOST_INPUTS] for part in (candidates, levels))

        outcome, classes, rare = features[j].standard(values), 0, values[:0]
        if features[j].levels is not None:
            outcome, rare = np.minimum(values, _MOST_CLASSES), values[values >= _MOST_CLASSES]
            classes = max(int(outcome.max()) + 1, 2)
        lesson = Lesson(gathered(features, inputs, state), levels, outcome, classes, luck, rng)
        counts = lesson.counts
        is_plain = rows < _LEAST_ROWS or not len(inputs) or not np.ptp(outcome[counts > 0])
        predictor, guesses = (regress if is_plain else learner)(lesson)

        pool, error, known = None, None, np.flatnonzero(guesses == guesses)
        if len(known):
            misses = (guesses - outcome)[known]
            error = float(
                np.mean(misses != 0) if classes else np.sqrt(np.mean(misses**2)) * features[j].scale
            )
        if donors and not classes and counts[known].any():
            known, guesses = np.repeat(known, counts[known]), guesses.astype(np.float32)
            known = known[np.argsort(guesses[known], kind="stable")]
            pool = Pool(guesses[known], values[known], ordinals[known], donors)
        return cls(j, inputs, predictor, pool, rare, error)

    def answer(self, features: Features, inputs: np.ndarray, random: Random | None) -> Answers:
        """The best guesses, or with `random` the draws, in natural units or level codes."""
        feature, found = features[self.feature], self.predictor.predict(inputs)
        if feature.levels is not None:
            return self._classes(found, random)
        if random is not None and self.pool is not None:
            return self.pool.match(found[:, 0], random)
        if random is not None and isinstance(self.predictor, Line):
            found = found + self.predictor.noise * normal(random)[:, None]
        return Answers(feature.natural(found[:, 0]))

    def _classes(self, shares: np.ndarray, random: Random | None) -> Answers:
        if random is None:
            chosen = shares[:, :_MOST_CLASSES].argmax(axis=1)
        else:
            totals = np.cumsum(shares, axis=1)
            chosen = np.sum(totals < random(0)[:, None] * totals[:, -1:], axis=1)
        probabilities, codes = shares[np.arange(len(shares)), chosen], chosen.astype(float)
        if random is not None and (is_rare := chosen == _MOST_CLASSES).any() and len(self.rare):
            codes[is_rare] = self.rare[(random(1)[is_rare] * len(self.rare)).astype(np.int64)]
            sizes = np.bincount(self.rare.astype(np.int64))
            probabilities[is_rare] *= sizes[codes[is_rare].astype(np.int64)] / len(self.rare)
        return Answers(codes, probabilities)


def gathered(
    features: Features, inputs: np.ndarray, state: np.ndarray, rows: np.ndarray | None = None
) -> np.ndarray:
    """A predictor's inputs, from a matrix in natural units."""
    cells = np.empty((len(inputs), state.shape[1] if rows is None else len(rows)))
    for j, out in zip(inputs, cells, strict=True):
        np.subtract(state[j] if rows is None else state[j].take(rows), features.centers[j], out=out)
    cells /= features.scales[inputs, None]
    return cells.T

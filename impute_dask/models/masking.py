"""Chooses the observed cells to hide: at random, or the way the real gaps lie.

Like `Features.matrix`, a mask has a row for each feature and a column for each row of the table.
The thresholds here are empirical.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from impute_dask.errors import InputError

Masking = Callable[[np.ndarray, np.random.Generator], np.ndarray]
"""From the mask of the observed cells, the mask of the cells to hide."""
_MIN_GAPS = 8
_MIN_COMPANION_EXCESS = 0.25
_MAX_COMPANION_BASE_RATE = 0.1
_BY_CHANCE = 0.01
"""All entities are out together if chance would explain less than this share of such gaps."""
_MAX_COVERED = 0.6
_MIN_SHARE = 0.01
"""For a larger share one copy is always made, however long it is."""


@dataclass(frozen=True)
class AtRandom:
    """Hides cells missing completely at random (MCAR)."""

    share: float
    order: Literal["C", "F"] = "C"
    """Whether the random stream runs along each feature (C) or along each row of the table (F)."""

    def __call__(self, observed: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        draws = rng.random(observed.size).reshape(observed.shape, order=self.order)
        return observed & (draws < self.share)


@dataclass(frozen=True)
class ByPatterns:
    """Gives rows the missingness patterns of other rows, so columns still go missing together."""

    share: float

    def __call__(self, observed: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        incomplete, rows = np.flatnonzero(~observed.all(axis=0)), observed.shape[1]
        if not len(incomplete):
            raise InputError(
                "The data has no gaps whose patterns could be copied. Use --hide random."
            )
        hidden = observed & ~observed[:, rng.choice(incomplete, rows)]
        # Half the rows at least stay as they are, or the commonest pattern would blank its columns.
        probability = min(self.share * observed.sum() / max(hidden.sum(), 1), 0.5)
        return hidden & (rng.random(rows) < probability)


@dataclass(frozen=True)
class WithCompanions:
    """Hides one feature, and its companions: the features that go missing together with it.

    A cancelled flight lacks its delay and its times at once. Hiding the delay alone would train and
    score a model on predictors that no real gap has.
    """

    feature: int
    companions: np.ndarray
    patterns: np.ndarray
    """The companions' gaps in the rows that lack the feature. Each masked row copies one."""

    @classmethod
    def of(cls, is_gap: np.ndarray, feature: int) -> "WithCompanions":
        gaps, rows = is_gap[feature].sum(), is_gap.shape[1]
        if not _MIN_GAPS <= gaps < rows:
            return cls(feature, np.empty(0, int), is_gap[:0])
        patterns = is_gap.compress(is_gap[feature], axis=1)
        # By rows, counting is many times as fast as along an axis.
        joint, total = (np.array([np.count_nonzero(row) for row in m]) for m in (patterns, is_gap))
        base_rate = (total - joint) / (rows - gaps)
        noise = 4 * np.sqrt(base_rate * (1 - base_rate) / gaps)  # four binomial standard errors
        is_companion = joint / gaps - base_rate > np.maximum(_MIN_COMPANION_EXCESS, noise)
        # If real rows often lack the companion, they train better: its absence may be informative.
        is_companion &= base_rate < _MAX_COMPANION_BASE_RATE
        is_companion[feature] = False
        return cls(feature, np.flatnonzero(is_companion), patterns[is_companion])

    def __call__(self, observed: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        hidden, rows = np.zeros(observed.shape, bool), np.flatnonzero(observed[self.feature])
        hidden[self.feature] = observed[self.feature]
        copied = rng.integers(self.patterns.shape[1], size=len(rows))
        hidden[np.ix_(self.companions, rows)] = self.patterns[:, copied]
        return hidden


class Runs(NamedTuple):
    """Stretches of consecutive rows within entities."""

    start: np.ndarray
    length: np.ndarray

    @classmethod
    def of(cls, mask: np.ndarray, is_first: np.ndarray) -> "Runs":
        """The stretches in which the mask holds. `is_first` marks each entity's first row."""
        continues = np.append(mask[1:] & mask[:-1] & ~is_first[1:], False)
        start = np.flatnonzero(mask & ~np.roll(continues, 1))
        return cls(start, np.flatnonzero(mask & ~continues) + 1 - start)

    def take(self, at: np.ndarray) -> "Runs":
        return Runs(self.start[at], self.length[at])

    def rows(self) -> np.ndarray:
        offsets = np.repeat(self.start - np.cumsum(self.length) + self.length, self.length)
        return offsets + np.arange(len(offsets))


@dataclass(frozen=True)
class LikeGaps:
    """Hides cells the way the real gaps lie: it copies real stretches of gaps to other places.

    A copy has the length of its original, and observed values on the same sides. So a gap in the
    middle, at either end or over the whole of an entity stays one. Its companions go with it, and
    so do all entities at moments when all are out. The rows must be sorted by entity and time.
    """

    share: float
    is_first: np.ndarray | None = None
    """Marks each entity's first row. By default, each row stands alone."""
    moments: np.ndarray | None = None
    """Each row's position among the distinct times."""
    complete_share: float | None = None
    """The share to hide, at random, of a column without gaps. By default, the same."""

    def __call__(self, observed: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.draw(observed, rng)[1]

    def draw(self, observed: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The cells that are like their own column's gaps, and those with their companions."""
        is_gap, (own, hidden) = ~observed, np.zeros((2, *observed.shape), bool)
        is_first = np.ones(observed.shape[1], bool) if self.is_first is None else self.is_first
        for j in np.flatnonzero(observed.any(axis=1)).tolist():
            together = WithCompanions.of(is_gap, j)
            share = self.share / (1 + together.patterns.sum() / max(is_gap[j].sum(), 1))
            sources, targets = self._copies(is_gap[j], is_first, share, rng)
            own[j, targets] = True
            hidden[np.ix_(together.companions, targets)] |= is_gap[together.companions][:, sources]
            if not (own[j] & observed[j]).any():
                share = share if is_gap[j].any() else self.complete_share or share
                own[j] = rng.random(observed.shape[1]) < share
        return own & observed, (own | hidden) & observed

    def _copies(
        self, is_gap: np.ndarray, is_first: np.ndarray, share: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Rows with a gap, and the rows to which each is copied."""
        if self.moments is None or not is_gap.any():
            return _copy_runs(is_gap, is_gap, is_first, share, rng)
        sizes, gaps = np.bincount(self.moments), np.bincount(self.moments, is_gap)
        is_out = (gaps >= 0.9 * sizes) & (is_gap.mean() ** gaps < _BY_CHANCE * is_gap.mean())
        outages = gaps[is_out].sum() / gaps.sum()
        is_single = is_gap & ~is_out[self.moments]
        sources, targets = _copy_runs(is_single, is_gap, is_first, share * (1 - outages), rng)
        origins, copies = _copy_runs(
            is_out, is_out, np.arange(len(sizes)) == 0, share * outages, rng
        )
        example, origin = np.zeros(len(sizes), int), np.full(len(sizes), -1)
        example[self.moments[is_gap]] = np.flatnonzero(is_gap)
        origin[copies] = example[origins]
        rows = np.flatnonzero(origin[self.moments] >= 0)
        return np.append(sources, origin[self.moments[rows]]), np.append(targets, rows)


def _copy_runs(
    is_source: np.ndarray,
    is_gap: np.ndarray,
    is_first: np.ndarray,
    share: float,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Copy random runs of `is_source` until they cover a share of the observed rows, by rejection
    sampling. Returns the rows of the originals and of the copies."""
    real, seen = Runs.of(is_source, is_first), np.append(0, np.cumsum(~is_gap))
    if not len(real.start) or not seen[-1]:
        return real.start[:0], real.start[:0]
    firsts, entity = np.flatnonzero(is_first), np.cumsum(is_first) - 1
    sizes, wanted = np.diff(firsts, append=len(is_gap)), share * seen[-1]
    tries = int(min(2 * wanted / real.length.mean() / (1 - is_gap.mean()) ** 3, len(is_gap))) + 20
    runs = real.take(rng.integers(len(real.start), size=tries))
    size = sizes[entity[runs.start]]
    leads, trails = (
        is_first[runs.start],
        runs.start + runs.length == firsts[entity[runs.start]] + size,
    )

    # The copy goes to an entity of about the same size.
    by_size = np.argsort(sizes, kind="stable")
    low, high = sizes[by_size].searchsorted([size / 2 + 0.5, size * 2])
    is_any = high - low < 2
    host = by_size[rng.integers(low * ~is_any, np.where(is_any, len(sizes), high))]
    room = sizes[host] - ~leads - ~trails
    length = np.where(leads & trails, room, np.minimum(runs.length, max(seen[-1] // 4, 1)))
    slack = np.maximum(room - length, 0)
    offset = np.where(leads, 0, 1 + np.where(trails, slack, rng.integers(slack + 1)))
    start = np.minimum(firsts[host] + offset, len(is_gap) - 1)
    end = np.minimum(start + length, len(is_gap))
    covered, is_bare = seen[end] - seen[start], np.append(is_gap, True)
    fits = (length <= room) & (leads | ~is_bare[start - 1]) & (trails | ~is_bare[end])
    at = np.flatnonzero(fits & (covered > 0) & (covered <= _MAX_COVERED * seen[-1]))
    # The last copy is kept with the probability that makes the expected share right.
    is_needed = np.cumsum(covered[at]) - covered[at] * rng.random() < wanted
    at = at[: max(int(is_needed.sum()), int(share > _MIN_SHARE))]
    at = at[np.argsort(start[at], kind="stable")]
    reached = np.append(-1, np.maximum.accumulate(end[at]))[:-1]
    at = at[start[at] - ~leads[at] >= reached]
    copies = Runs(start[at], length[at])
    within = copies.rows() - np.repeat(copies.start, copies.length)
    originals = np.repeat(runs.start[at], copies.length)
    return originals + within % np.repeat(runs.length[at], copies.length), copies.rows()


def one_per_row(observed: np.ndarray, rng: np.random.Generator | None = None) -> np.ndarray:
    """A masking that hides each feature in turn, from one row to the next."""
    features, rows = observed.shape
    return observed & (np.arange(rows) % features == np.arange(features)[:, None])

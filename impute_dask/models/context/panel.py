"""Panel data: rows in memory, sorted by entity and time, and the sets of rows that inform each."""

from collections.abc import Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from impute_dask.models.context.clock import Clock
from impute_dask.stats.sorting import Groups, has_sort_key, stable_order
from impute_dask.table.arrays import run_starts
from impute_dask.table.batch import Batch
from impute_dask.table.stored import stored

_CYCLES_AROUND = 7
"""A season's mean is over so many cycles on either side."""
_MAX_PHASES = 366


@stored("panel-index", "entity clock groups past_only step cycles has_peers")
class PanelIndex:
    """What ties a table's rows together."""

    entity: list[str]
    clock: Clock | None
    """Without one, an entity's rows are taken in their stored order."""
    groups: list[list[str]]
    """Other keys whose rows are alike, such as a pupil's class."""
    past_only: bool
    step: float = 1.0
    """The usual time from one row of an entity to the next."""
    cycles: Sequence[float] = ()
    """The lengths of the cycles that the values follow, in steps."""
    has_peers: bool = False
    """Whether the series are long enough to tell which entities move together."""

    @property
    def time(self) -> str | None:
        return self.clock.column if self.clock else None

    @property
    def keys(self) -> list[str]:
        return [*self.entity, *([self.time] if self.time else [])]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys([*self.keys, *(name for key in self.groups for name in key)]))

    def times(self, batch: Batch) -> np.ndarray:
        """In natural units. NaN for a row that lacks its time or its entity."""
        clock = self.clock
        times = clock.times(batch[clock.column]) if clock else batch.ordinals.astype(float)
        has_entity = has_sort_key([batch[name] for name in self.entity], len(batch))
        return np.where(has_entity & np.isfinite(times), times, np.nan)

    def __str__(self) -> str:
        parts = [f"entity {' + '.join(self.entity)}" if self.entity else "one series"]
        parts += [f"time {self.time}"] if self.time else []
        parts += [f"group {' + '.join(key)}" for key in self.groups]
        return ", ".join(parts + ["no later rows"] * self.past_only)

    def describe(self) -> dict[str, Any]:
        """Cycles are in the time's own units: seconds for dates and times."""
        return {
            "entity": self.entity,
            "time": self.time,
            "groups": self.groups,
            "cycles": [round(cycle * self.step, 6) for cycle in self.cycles],
            "past_only": self.past_only,
            "summary": str(self),
        }


def key_codes(batch: Batch, key: Sequence[str]) -> np.ndarray:
    """A number for each distinct key, whatever the rows' order. -1 where a part is missing."""
    arrays = [batch[name] for name in key]
    found = Groups.by(arrays, len(batch)).codes.astype(np.int64)
    return np.where(has_sort_key(arrays, len(batch)), found, -1)


def run_bounds(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each position, where its run of equal keys starts and ends."""
    starts = run_starts(keys)
    sizes = np.diff(starts, append=len(keys))
    return np.repeat(starts, sizes), np.repeat(starts + sizes, sizes)


class Windows(NamedTuple):
    """For each row a set of rows that includes it: those from `start` to `end` in some order."""

    order: np.ndarray | None
    start: np.ndarray
    end: np.ndarray

    @classmethod
    def of(
        cls,
        keys: np.ndarray,
        times: np.ndarray | None = None,
        is_last: np.ndarray | bool = False,
        reach: int = 2**40,
    ) -> "Windows":
        """The rows of the same key, at most `reach` away. One that `is_last` sees no later one."""
        order = stable_order(keys) if times is None else stable_order(keys, times)
        position = np.empty_like(order)
        position[order] = np.arange(len(order))
        start, end = (bound[position] for bound in run_bounds(keys[order]))
        start = np.where(keys < 0, position, np.maximum(start, position - reach))
        end = np.where(is_last | (keys < 0), position + 1, np.minimum(end, position + reach + 1))
        return cls(order, start, end)

    def _ordered(self, values: np.ndarray) -> np.ndarray:
        return values if self.order is None else values.take(self.order)

    def mean(self, values: np.ndarray, prior: float = 0.01) -> tuple[np.ndarray, np.ndarray]:
        """The leave-one-out mean and count, shrunken to 0 as if by `prior` more values."""
        # Sums and counts travel together, as the two parts of complex numbers.
        cells, totals = np.empty(len(values), complex), np.zeros(len(values) + 1, complex)
        cells.imag = is_observed = values == values
        cells.real = np.where(is_observed, values, 0)
        np.cumsum(self._ordered(cells), out=totals[1:])
        others = totals.take(self.end) - totals.take(self.start) - cells
        means = np.where(others.imag > 0, others.real, 0) / (others.imag + prior)
        return means.astype(np.float32), others.imag.astype(np.float32)

    def nearest(self, is_observed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each row without a value, the rows with one before and after it, or -1."""
        observed = np.flatnonzero(self._ordered(is_observed))
        rows = np.arange(len(is_observed))
        before = np.empty_like(rows)
        before[self._ordered(rows)] = np.cumsum(self._ordered(is_observed)) - 1
        positions = np.append(observed, -1)
        rows = np.append(self._ordered(rows), -1)
        early, late = positions[before], positions[before + 1]
        early, late = np.where(early >= self.start, early, -1), np.where(late < self.end, late, -1)
        return rows[early], rows[late]

    def shares(self, classes: np.ndarray, at: np.ndarray, asked: np.ndarray) -> np.ndarray:
        """How often each class in a column of `asked` occurs in the window of that row of `at`,
        and in the last row how many classes are observed there."""
        ordered, rows = self._ordered(classes), len(classes)
        observed = np.flatnonzero(ordered == ordered)
        keys = np.sort(ordered[observed].astype(np.int64) * rows + observed)
        start, end = self.start[at], self.end[at]
        counts = keys.searchsorted(asked * rows + end) - keys.searchsorted(asked * rows + start)
        total = observed.searchsorted(end) - observed.searchsorted(start)
        return np.vstack([counts / np.maximum(total, 1), total], dtype=np.float32)


class Panel:
    """The rows of a batch that have an entity and a time. A *row* here is a position in `order`."""

    def __init__(self, index: PanelIndex, batch: Batch) -> None:
        self.index, times = index, index.times(batch)
        placed = np.flatnonzero(times == times)
        entities = key_codes(batch, index.entity)
        self.order = (
            placed[stable_order(entities[placed], times[placed])] if len(placed) else placed
        )
        self.rows = np.arange(len(placed))
        self.start, self.end = run_bounds(entities[self.order])
        """Where each row's entity starts and ends."""
        self.times = times[self.order] / index.step if index.time else self.rows.astype(float)
        self.is_last = np.full(len(placed), index.past_only)
        """The rows that no later row informs."""
        self._groups = [key_codes(batch, key)[self.order] for key in index.groups]

    def __len__(self) -> int:
        return len(self.order)

    def masked(self, hidden: Mapping[str, np.ndarray], is_last: np.ndarray) -> "Panel":
        """With some cells of the groups' keys hidden, and more rows that see no later ones."""
        other = copy(self)
        other.is_last, other._groups = self.is_last | is_last, []
        for key, found in zip(self.index.groups, self._groups, strict=True):
            masks = [hidden[name] for name in key if name in hidden]
            other._groups.append(np.where(np.any(masks, axis=0), -1, found))
        for name in ("entity", "nearby", "seasons", "groups"):
            vars(other).pop(name, None)
        return other

    @cached_property
    def entity(self) -> Windows:
        return Windows(None, self.start, np.where(self.is_last, self.rows + 1, self.end))

    @cached_property
    def nearby(self) -> list[Windows]:
        """The entity's rows within a short and a longer reach."""
        _, start, end = self.entity
        return [
            Windows(None, np.maximum(start, self.rows - far), np.minimum(end, self.rows + far + 1))
            for far in (4, 32)
        ]

    @cached_property
    def moment_codes(self) -> np.ndarray | None:
        """Each row's position among the distinct times, if entities can share them."""
        if not (self.index.entity and self.index.time):
            return None
        # Clocks that tick a little apart still meet. That would let in a slightly later row.
        times = self.times if self.index.past_only else np.floor(self.times + 0.4999)
        return np.unique(times, return_inverse=True)[1]

    @cached_property
    def moment(self) -> Windows | None:
        return None if self.moment_codes is None else Windows.of(self.moment_codes)

    @cached_property
    def groups(self) -> list[Windows]:
        times = self.times if self.index.time else self.order
        return [Windows.of(found, times, self.index.past_only) for found in self._groups]

    @cached_property
    def seasons(self) -> list[Windows]:
        return list(map(self.season, self.index.cycles))

    def season(self, cycle: float) -> Windows:
        """The entity's rows at the same phase of the nearest cycles."""
        phases = min(round(cycle), _MAX_PHASES)
        phase = np.floor(self.times / cycle % 1 * phases + 0.4999).astype(np.int64) % phases
        reach = _CYCLES_AROUND * round(cycle / phases)
        return Windows.of(self.start * phases + phase, None, self.is_last, reach)

    @property
    def keyed(self) -> list[Windows]:
        """The rows that share the entity, the moment, and each other key."""
        return [self.entity, *([self.moment] if self.moment else []), *self.groups]

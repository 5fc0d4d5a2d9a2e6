"""Proposes a table's entity, time and other keys, from a sample.

Rows of one entity are alike in what the rest of their row does not explain. So a candidate is
scored by the lag-one autocorrelation of a linear model's residuals, in its order. A proposal is
only kept if its model then gains on held-out cells. The thresholds are empirical.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from impute_dask.errors import InputError
from impute_dask.models.context.clock import Clock
from impute_dask.models.context.history import MAX_PEERS
from impute_dask.models.context.panel import Panel, PanelIndex, Windows, key_codes
from impute_dask.models.features import Features
from impute_dask.models.gaussian.joint import JointModel
from impute_dask.stats.sorting import ranks, stable_order
from impute_dask.table import numbers, ordering
from impute_dask.table.arrays import run_starts, value_type
from impute_dask.table.batch import Batch, Column, Kind

_TIME_NAME = re.compile(
    r"(^|[\W_])(t|ts|dt|yr|year|quarter|month|week|day|date|hour|minute|second|time|timestamp|epoch"
    r"|period|step|wave|visit|round|session|season|cycle|seq|sequence|occasion)s?($|[\W_\d])"
)
_DATE_LIKE = re.compile(r"(19|20)\d\d|\d[-/.]\d\d?[-/.]\d")
_YEARS = 1500, 2200
_MAX_KEYS, _MAX_PAIRED_KEYS, _MAX_TIMES, _MAX_GROUPS, _MAX_KEY_PARTS = 16, 6, 3, 3, 3
_MAX_ORDERED_LEVELS = 24
_MAX_MISSING = 0.05
_MIN_ROWS, _MIN_PAIRS = 40, 30
_MIN_Z_SCORE = 4.5
"""Some hundreds of candidates and columns are tried, and chance should pass none."""
_MIN_GAIN, _MIN_GROUP_GAIN = 0.04, 0.01
"""As a share of a column's residual variance."""
_SETTLED_GAIN = 0.3
_MIN_IMPROVEMENT = 1.1
_SCORED_COLUMNS = 16
_FITTED_ROWS = 3_000
_LINEAR_LEVELS = 32
"""The row model's linear part already has a mean for each of so many levels."""
_DAY = 86_400.0
_CALENDAR = _DAY, 7 * _DAY, 365.2425 * _DAY
_COUNTED_CYCLES = 4, 7, 12, 24, 48, 52, 96, 168, 288, 365
_MIN_PEER_ROWS = 48


class Request(NamedTuple):
    """What the user said. None leaves it to be found."""

    entity: list[str] | None
    time: str | None
    past_only: bool


class Proposal(NamedTuple):
    index: PanelIndex
    settled: list[str]
    """The columns in which a neighbour explains much of what the row does not."""


class Search:
    def __init__(
        self,
        sample: Batch,
        share: float,
        columns: Mapping[str, Column],
        features: Features,
        targets: Sequence[str],
        seed: int,
    ) -> None:
        """The sample holds that `share` of all rows. `columns` are those that may be keys."""
        self._sample, self._share, self._columns = sample, share, columns
        self._features, self._targets, self._seed = features, targets[:_SCORED_COLUMNS], seed
        self._codes: dict[str, np.ndarray] = {}
        self._clocks: dict[str, Clock | None] = {}
        self._orders: dict[str | None, tuple[np.ndarray, np.ndarray]] = {}

    def propose(self, request: Request) -> Proposal | None:
        if request.time and not self._clock(request.time):
            raise InputError(
                f"time: {request.time!r} cannot be put in order, as only some of its values are "
                "dates or numbers. Correct the others, or list them under `missing_values`."
            )
        if len(self._sample) < _MIN_ROWS and not request.entity:
            return None
        clocks = [name for name in self._columns if self._is_time(name)]
        clocks.sort(key=lambda name: -self._code(name).max())
        times: list[str | None] = [request.time] if request.time else [*clocks[:_MAX_TIMES], None]
        keys = [n for n in self._keys() if n != request.time and self._columns[n].kind != Kind.TIME]
        entities = [request.entity] if request.entity is not None else self._entities(keys, clocks)
        candidates = [
            (entity, time)
            for time in times
            for entity in entities
            if time not in entity and (time or request.entity or self._has_many_levels(entity))
        ]
        if not candidates:
            return None
        gains = [self._gains(*candidate) for candidate in candidates]
        # Of equal candidates, the one with a time and the shortest key.
        scores = [
            g.sum() * 0.95 ** (len(e) + 3 * (t is None))
            for g, (e, t) in zip(gains, candidates, strict=True)
        ]
        entity, time = candidates[best := int(np.argmax(scores))]
        if gains[best].max(initial=0) < _MIN_GAIN and not (request.entity or request.time):
            return None
        if request.entity is None:
            entity = self._completed(entity, time, keys)
        if time is None:
            time = self._counter(entity, clocks)
        groups = self._groups(entity, time, keys, request.past_only)
        index = PanelIndex(entity, self._clock(time) if time else None, groups, request.past_only)
        settled = np.flatnonzero(gains[best] > _SETTLED_GAIN)
        return Proposal(index, [self._scored[j] for j in settled])

    @property
    def has_clock(self) -> bool:
        return any(map(self._is_time, self._columns))

    def _clock(self, name: str) -> Clock | None:
        if name not in self._clocks:
            try:
                self._clocks[name] = Clock.of(self._columns[name], self._sample[name])
            except (ordering.Misfit, pa.ArrowException):
                self._clocks[name] = None
        return self._clocks[name]

    def _is_time(self, name: str) -> bool:
        column, cells = self._columns[name], self._sample[name]
        if cells.null_count > _MAX_MISSING * len(cells) or self._code(name).max() < 1:
            return False
        if not numbers.is_quantity(cells.type):
            # Readings are slow to set up, so only text that looks like dates is read.
            is_text = pa.types.is_string(value_type(cells.type))
            is_dates = is_text and all(map(_DATE_LIKE.search, cells[:50].drop_null().to_pylist()))
            return is_dates and bool((clock := self._clock(name)) and clock.is_calendar)
        if column.kind == Kind.TIME or not numbers.is_number(cells.type):
            return True
        values = numbers.floats(cells)
        is_years = _YEARS[0] <= np.nanmin(values) and np.nanmax(values) <= _YEARS[1]
        words = re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()
        return bool(_TIME_NAME.search(words)) or (is_years and not pa.types.is_floating(cells.type))

    def _keys(self) -> list[str]:
        """The columns whose values recur. Names and labels come before numbers."""

        def recurs(name: str) -> bool:
            if pa.types.is_floating(self._sample[name].type):
                values = numbers.floats(self._sample[name][:1_000])
                if (values != np.rint(values))[values == values].any():
                    return False  # pandas holds integers with gaps as floats
            counts = np.bincount(self._code(name) + 1)[1:]
            return (
                np.count_nonzero(counts) > 1
                and counts.sum() - np.count_nonzero(counts) >= _MIN_PAIRS
            )

        found = list(filter(recurs, self._columns))
        found.sort(
            key=lambda n: (self._is_number(n), self._sample[n].null_count > 0, -self._code(n).max())
        )
        return found[:_MAX_KEYS]

    def _entities(self, keys: list[str], clocks: list[str]) -> list[list[str]]:
        whole = [n for n in keys if np.mean(self._code(n) < 0) <= _MAX_MISSING and n not in clocks]
        pairs = combinations(whole[:_MAX_PAIRED_KEYS], 2)
        return [[], *([name] for name in whole), *map(list, pairs)]

    def _is_number(self, name: str) -> bool:
        return self._columns[name].kind == Kind.NUMBER and not self._columns[name].is_partition

    def _has_many_levels(self, key: list[str]) -> bool:
        """Whether the row model lacks the key's means: it has no indicator for each value."""
        is_known = len(key) == 1 and key[0] in self._features.names and not self._is_number(key[0])
        return bool(key) and not (is_known and self._code(key[0]).max() < _LINEAR_LEVELS)

    def _code(self, name: str) -> np.ndarray:
        """Each row's position among the column's values in ascending order, or -1."""
        if name not in self._codes:
            cells = self._sample[name]
            found, is_there = np.full(len(cells), -1), numbers.is_finite(cells)
            order = (
                ranks(cells) if numbers.is_quantity(cells.type) else key_codes(self._sample, [name])
            )
            found[is_there] = np.unique(order[is_there], return_inverse=True)[1]
            self._codes[name] = found
        return self._codes[name]

    def _key(self, names: Sequence[str]) -> np.ndarray:
        key = np.zeros(len(self._sample), np.int64)
        for code in map(self._code, names):
            key = np.where((key < 0) | (code < 0), -1, key * (code.max() + 1) + code)
        return key

    def _in_time(self, time: str | None) -> tuple[np.ndarray, np.ndarray]:
        """The rows that have a time, in its order, and every row's time."""
        if time not in self._orders:
            times = self._sample.ordinals.astype(float)
            if time:
                clock = self._clock(time)
                times = clock.times(self._sample[time]) if clock else times * np.nan
            rows = np.flatnonzero(np.isfinite(times))
            self._orders[time] = rows[np.argsort(times[rows], kind="stable")], times
        return self._orders[time]

    def _pairs(self, key: np.ndarray, time: str | None) -> tuple[np.ndarray, np.ndarray]:
        """The rows that follow each other within a key."""
        rows = self._in_time(time)[0]
        rows = rows[key[rows] >= 0]
        rows = rows[stable_order(key[rows])] if len(rows) else rows
        at = np.flatnonzero(np.diff(key[rows]) == 0)
        return rows[at], rows[at + 1]

    def _crowding(self, key: np.ndarray, time: str | None) -> float:
        """How many rows of the whole table share a row's entity and time."""
        (first, second), times = self._pairs(key, time), self._in_time(time)[1]
        ties = np.count_nonzero(times[first] == times[second])
        return 1 + ties / max(len(key) - ties, 1) / self._share

    def _gains(
        self, entity: list[str], time: str | None, residuals: np.ndarray | None = None
    ) -> np.ndarray:
        """For each column, about the share of its residual variance that a neighbour explains."""
        residuals, key = self._residuals if residuals is None else residuals, self._key(entity)
        first, second = self._pairs(key, time)
        correlations = _correlations(residuals, first, second)
        for name in filter(self._is_number, entity):
            # Rows with the same measurement are alike too, but so are those with a similar one.
            others = self._key([n for n in entity if n != name])
            rows = stable_order(others, self._code(name), self._in_time(time)[1])
            starts = run_starts(key[rows])
            sizes = np.diff(starts, append=len(rows))
            steps = np.repeat(sizes, sizes)
            at = np.flatnonzero(np.arange(len(rows)) + steps < len(rows))
            correlations -= _correlations(residuals, rows[at], rows[at + steps[at]], 0)
        is_scored = ~np.isin(self._scored, [*entity, time or ""])
        coverage = min(2 * len(first) / len(key) / self._share, 1)
        crowding = self._crowding(key, time) if time else 1
        return np.maximum(correlations, 0) ** 2 * is_scored * coverage / np.sqrt(crowding)

    def _completed(self, entity: list[str], time: str | None, keys: list[str]) -> list[str]:
        """With one more column, if rows of one entity share their time and it tells them apart."""
        if len(entity) != _MAX_KEY_PARTS - 1:
            return entity
        least = _MIN_IMPROVEMENT * self._gains(entity, time).sum()
        longer = [
            [*entity, name] for name in keys[:_MAX_PAIRED_KEYS] if name not in (*entity, time)
        ]
        scores = [self._gains(key, time).sum() for key in longer]
        return longer[int(np.argmax(scores))] if max(scores, default=0) > least else entity

    def _counter(self, entity: list[str], clocks: list[str]) -> str | None:
        """A column of any name that numbers each entity's rows, in an order that is no worse."""
        best, least = None, self._gains(entity, None).sum() / _MIN_IMPROVEMENT
        for name, column in self._columns.items():
            code = self._code(name)
            is_few = code.max() < (len(code) // 4 if column.is_numeric else _MAX_ORDERED_LEVELS)
            is_whole = code.min() >= 0 and name not in entity and (is_few or name in clocks)
            is_whole = is_whole and len(
                self._pairs(self._key([*entity, name]), None)[0]
            ) <= 0.02 * len(self._pairs(self._key(entity), None)[0])
            if is_whole and (gain := self._gains(entity, name).sum()) > least:
                best, least = name, gain
        return best

    def _groups(
        self, entity: list[str], time: str | None, keys: list[str], past_only: bool
    ) -> list[list[str]]:
        """Greedily, the keys that explain what the entity, the moment and earlier keys do not."""
        own, found = self._key(entity), list[list[str]]()
        names = [name for name in keys if name not in (*entity, time)]
        candidates = [[name] for name in names if self._has_many_levels([name])]
        candidates += [[name, time] for name in names if time and entity]
        residuals = self._residuals
        for key in [time] if time and entity else []:
            residuals = _without_means(residuals, self._key([key]))
        pairs = []
        for key in candidates:
            first, second = self._pairs(self._key(key), time)
            is_other = own[first] != own[second] if entity else np.ones(len(first), bool)
            pairs.append((first[is_other], second[is_other]))
        while candidates and len(found) < _MAX_GROUPS:
            gains = [
                _correlations(residuals, *pair) ** 2
                * ~np.isin(self._scored, key)
                * min(2 * len(pair[0]) / len(own) / self._share, 1)
                for key, pair in zip(candidates, pairs, strict=True)
            ]
            best = int(np.argmax([gain.sum() for gain in gains]))
            if gains[best].max(initial=0) < _MIN_GROUP_GAIN:
                break
            found.append(candidates.pop(best))
            pairs.pop(best)
            residuals = _without_means(residuals, self._key(found[-1]))
        return found

    @cached_property
    def _scored(self) -> list[str]:
        return [self._features[j].name for j in self._features.positions(self._targets)]

    @cached_property
    def _residuals(self) -> np.ndarray:
        """A column for each scored feature: standardized, cut back to three, and NaN at gaps."""
        features, values = self._features, self._features.matrix(self._sample)
        some = np.ascontiguousarray(values[:, :: len(self._sample) // _FITTED_ROWS + 1])
        joint = JointModel.on_sample(features, some, self._seed, sweeps=3, tolerance=0.02)
        rows, scored = np.arange(len(self._sample)), features.positions(self._targets)
        scores = np.hstack(
            [block.complete(values, rows) @ block.precision for block in joint.blocks]
        )
        residuals = scores[:, [joint.spans[j].start for j in scored]].astype(np.float32)
        is_gap = np.isnan(values[scored]).T
        for _ in range(2):
            residuals[is_gap] = 0
            counts = np.maximum(np.sum(~is_gap, axis=0), 1)
            residuals -= ~is_gap * (residuals.sum(axis=0) / counts)
            residuals = np.clip(
                residuals / np.sqrt((residuals**2).sum(axis=0) / counts + 1e-12), -3, 3
            )
        return np.where(is_gap, np.nan, residuals).astype(np.float32)


def _correlations(
    residuals: np.ndarray, first: np.ndarray, second: np.ndarray, z: float = _MIN_Z_SCORE
) -> np.ndarray:
    """Of each column between these rows, or 0 if it is not `z` standard errors above that."""
    step = len(first) // 8_000 + 1
    a, b = residuals[first[::step]], residuals[second[::step]]
    is_whole = (a == a) & (b == b)
    a, b = np.where(is_whole, a, 0), np.where(is_whole, b, 0)
    counts, products = is_whole.sum(axis=0), np.einsum("ij,ij->j", a, b)
    spread = np.sqrt(np.einsum("ij,ij->j", a, a) * np.einsum("ij,ij->j", b, b)) + 1e-9
    noise = np.sqrt(np.einsum("ij,ij->j", a * b, a * b))
    return np.where((products > z * noise) & (counts >= _MIN_PAIRS), products / spread, 0).round(4)


def _without_means(residuals: np.ndarray, key: np.ndarray) -> np.ndarray:
    windows = Windows.of(key)
    return np.column_stack([cells - windows.mean(cells, 2)[0] for cells in residuals.T])


def refined(index: PanelIndex, rows: Batch, features: Features) -> PanelIndex:
    """With the step, the cycles and the peers that whole stretches of rows show."""
    panel = Panel(index, rows)
    steps = np.diff(panel.times)[panel.start[1:] == panel.start[:-1]]
    if index.clock is None or not (steps > 0).any():
        return index
    clock, step = index.clock, float(np.median(steps[steps > 0]))
    entities, length = len(np.unique(panel.start)), float(np.median(panel.end - panel.start))
    has_peers = 1 < entities <= MAX_PEERS and length >= _MIN_PEER_ROWS and not index.past_only
    index = replace(index, step=step, has_peers=has_peers)
    panel = Panel(index, rows)
    lengths = [cycle / step for cycle in _CALENDAR] if clock.is_calendar else _COUNTED_CYCLES
    span = np.median(panel.times[panel.end - 1] - panel.times[panel.start])
    series = [
        f.standard(numbers.floats(rows[f.name])[panel.order])
        for f in features.members
        if f.levels is None
    ]
    changes = [np.diff(np.clip(cells, -5, 5), prepend=np.nan) for cells in series[:_SCORED_COLUMNS]]
    changes = [np.where(panel.start == panel.rows, np.nan, cells) for cells in changes]
    seasons = {float(cycle): panel.season(cycle) for cycle in lengths if 3 <= cycle <= span / 1.5}
    found: list[float] = []
    while seasons and changes and len(found) < 2:
        means = {cycle: [s.mean(cells, 1)[0] for cells in changes] for cycle, s in seasons.items()}
        rows_, scores = panel.rows, {}
        for cycle, expected in means.items():
            both = np.vstack([np.column_stack(changes), np.column_stack(expected)])
            scores[cycle] = _correlations(both, rows_, rows_ + len(rows_)).max()
        if scores[best := max(scores, key=scores.__getitem__)] < 0.05:
            break
        found.append(best)
        del seasons[best]
        changes = [cells - mean for cells, mean in zip(changes, means[best], strict=True)]
    return replace(index, cycles=found)

"""Proposes a table's entity, time and other keys, from a sample.

Rows of one entity are alike in what the rest of their row does not explain. So a candidate is
scored by the lag-one autocorrelation of a linear model's residuals, in its order. A proposal is
only kept if its model then gains on held-out cells. The thresholds are empirical.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from impute_dask.errors import InputError
from impute_dask.models.context.clock import MAX_LABELS, Clock
from impute_dask.models.context.panel import PanelIndex, Windows, key_codes
from impute_dask.models.features import Features
from impute_dask.models.gaussian.joint import JointModel
from impute_dask.stats.sorting import ranks, stable_order
from impute_dask.table import numbers, ordering
from impute_dask.table.arrays import value_type
from impute_dask.table.batch import Batch, Column, Kind

_TIME_NAME = re.compile(
    r"(^|[\W_])(t|ts|dt|yr|year|quarter|month|week|day|date|hour|minute|second|time|timestamp|epoch"
    r"|period|step|wave|visit|round|session|season|cycle|seq|sequence|occasion)s?($|[\W_\d])"
)
_DATE_LIKE = re.compile(r"(19|20)\d\d|\d[-/.]\d\d?[-/.]\d")
_YEARS = 1500, 2200
_MAX_KEYS, _MAX_PAIRED_KEYS, _MAX_TIMES, _MAX_GROUPS, _MAX_KEY_PARTS = 16, 6, 3, 3, 3
_MAX_MISSING = 0.05
_MIN_ROWS, _MIN_PAIRS = 40, 30
_MIN_Z_SCORE = 4.5
"""Some hundreds of candidates and columns are tried, and chance should pass none."""
_MIN_GAIN, _MIN_GROUP_GAIN = 0.04, 0.02
"""As a share of a column's residual variance."""
_PER_PART = 0.8
"""What a score is multiplied by for each column of the key, and by half for lacking a time."""
_BLUR, _MAX_BLURRED = 6, 0.8
"""A number names something if mixing so many of its values leaves less than that correlation."""
_MAX_NUMBER_SHARE, _MIN_NUMBER_CORRELATION = 0.05, 0.4
_MAX_EXCEPTIONS = 0.02
_MAX_COUNT = 4
"""A counter has at most so many times the values that the longest entity has rows."""
SCORED_COLUMNS = 16
_FITTED_ROWS = 3_000
_LINEAR_LEVELS = 32
"""The row model's linear part already has a mean for each of so many levels."""


class Request(NamedTuple):
    """What the user said. None leaves it to be found."""

    entity: list[str] | None
    time: str | None
    past_only: bool


@dataclass(frozen=True)
class Proposal:
    index: PanelIndex
    row_errors: dict[str, float]
    """For each number, the standard error of its linear regression on the rest of the row."""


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
        self._features, self._targets, self._seed = features, targets[:SCORED_COLUMNS], seed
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
        scores = [
            g.sum() * _PER_PART ** (max(len(e), 0.5) + 0.5 * (t is None))
            for g, (e, t) in zip(gains, candidates, strict=True)
        ]
        entity, time = candidates[best := int(np.argmax(scores))]
        if gains[best].max(initial=0) < _MIN_GAIN and not (request.entity or request.time):
            return None
        if request.entity is None:
            entity = self._completed(entity, time, keys)
        if time is None:
            time = self._counter(entity, clocks)
        groups = self._groups(entity, time, keys)
        index = PanelIndex(entity, self._clock(time) if time else None, groups, request.past_only)
        joint, members = self._joint, self._features.members
        precision = np.concatenate([np.diag(block.precision) for block in joint.blocks])
        errors = {
            f.name: f.scale / precision[joint.spans[j].start] ** 0.5
            for j, f in enumerate(members)
            if f.levels is None
        }
        return Proposal(index, errors)

    @property
    def has_clock(self) -> bool:
        return any(map(self._is_time, self._columns))

    def _clock(self, name: str) -> Clock | None:
        if name not in self._clocks:
            try:
                self._clocks[name] = Clock.of(self._columns[name], self._sample[name])
            except (ordering.ParseError, pa.ArrowException):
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
            return bool(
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

    def _explained(
        self,
        names: Sequence[str],
        time: str | None,
        residuals: np.ndarray,
        apart: Sequence[str] = (),
    ) -> np.ndarray:
        """For each column, about the share of its residual variance that the previous row of the
        same key explains. Pairs that also share the key `apart` do not count."""

        def pairs(key: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            first, second = self._pairs(key, time)
            is_other = own[first] != own[second] if apart else slice(None)
            return first[is_other], second[is_other]

        own = self._key(apart)
        first, second = pairs(self._key(names))
        correlations = correlations_of(residuals, first, second)
        for name in filter(self._is_number, names if correlations.any() else ()):
            # An attribute of the entity, such as a county's state, needs no such proof.
            if name == time or (apart and self._determines(apart, name)):
                continue
            # Rows with the same measurement are alike too, but no more than those of a similar one.
            code, rest = self._code(name), self._key([n for n in names if n != name])
            blurred = code + self._blur + rest * (code.max() + _BLUR)
            control = correlations_of(residuals, *pairs(np.where(code < 0, -1, blurred)), 0)
            correlations *= control < _MAX_BLURRED * correlations
            if apart:  # a few special values of a measurement do not make it a key
                is_even = np.bincount(code + 1)[1:].max() <= _MAX_NUMBER_SHARE * len(code)
                correlations *= is_even & (correlations > _MIN_NUMBER_CORRELATION)
        partners = len(first) / max(len(own) - len(first), 1) / self._share
        is_scored = ~np.isin(self._scored, [*names, time or ""])
        return correlations**2 * is_scored * partners / (partners + 1)

    def _gains(self, entity: list[str], time: str | None) -> np.ndarray:
        """Less if many rows of the whole table would share an entity and a time."""
        gains = self._explained(entity, time, self._residuals)
        if not gains.any():
            return gains
        (first, second), times = self._pairs(self._key(entity), time), self._in_time(time)[1]
        ties = int(np.sum(times[first] == times[second]))
        return gains / np.sqrt(1 + ties / max(len(times) - ties, 1) / self._share)

    def _determines(self, key: Sequence[str], name: str) -> bool:
        first, second = (self._code(name)[rows] for rows in self._pairs(self._key(key), None))
        is_known = (first >= 0) & (second >= 0)
        return bool(np.sum(is_known & (first != second)) < _MAX_EXCEPTIONS * is_known.sum())

    def _completed(self, entity: list[str], time: str | None, keys: list[str]) -> list[str]:
        """With one more column, if rows of one entity share their time and it tells them apart."""
        if len(entity) != _MAX_KEY_PARTS - 1:
            return entity
        least = self._gains(entity, time).sum() / _PER_PART
        longer = [
            [*entity, name] for name in keys[:_MAX_PAIRED_KEYS] if name not in (*entity, time)
        ]
        scores = [self._gains(key, time).sum() for key in longer]
        return longer[int(np.argmax(scores))] if max(scores, default=0) > least else entity

    def _counter(self, entity: list[str], clocks: list[str]) -> str | None:
        """A column of any name that numbers each entity's rows, in an order that is no worse."""
        best, least = None, self._gains(entity, None).sum() * _PER_PART**0.5
        pairs = len(self._pairs(key := self._key(entity), None)[0])
        longest = np.unique(key, return_counts=True)[1].max() / self._share
        for name, column in self._columns.items():
            code = self._code(name)
            is_few = code.max() < (len(code) // 4 if column.is_numeric else MAX_LABELS)
            if code.min() < 0 or name in entity or not (is_few or name in clocks):
                continue
            repeats = len(self._pairs(self._key([*entity, name]), None)[0])
            is_counter = repeats <= _MAX_EXCEPTIONS * pairs and code.max() < _MAX_COUNT * longest
            if is_counter and (gain := self._gains(entity, name).sum()) > least:
                best, least = name, gain
        return best

    def _groups(self, entity: list[str], time: str | None, keys: list[str]) -> list[list[str]]:
        """Greedily, the keys that explain what the entity, the moment and earlier keys do not."""
        names = [
            n
            for n in keys
            if n not in (*entity, time) and not (time and self._determines([time], n))
        ]
        candidates = [[name] for name in names if self._has_many_levels([name])]
        residuals, found = self._residuals, list[list[str]]()
        if time and entity:
            candidates = [[name, time] for name in names] + candidates
            residuals = _without_means(residuals, self._key([time]))
        while candidates and len(found) < _MAX_GROUPS:
            gains = [self._explained(key, time, residuals, entity) for key in candidates]
            useful = [i for i, gain in enumerate(gains) if gain.max() >= _MIN_GROUP_GAIN]
            candidates = [
                candidates[i]
                for i in sorted(useful, key=lambda i: -gains[i].sum() * len(candidates[i]))
            ]
            if candidates:
                found.append(candidates.pop(0))
                residuals = _without_means(residuals, self._key(found[-1]))
        return found

    @cached_property
    def _blur(self) -> np.ndarray:
        return np.random.default_rng(self._seed).integers(_BLUR, size=len(self._sample))

    @cached_property
    def _scored(self) -> list[str]:
        return [self._features[j].name for j in self._features.positions(self._targets)]

    @cached_property
    def _joint(self) -> JointModel:
        rows = np.arange(0, len(self._sample), len(self._sample) // _FITTED_ROWS + 1)
        values = self._features.matrix(self._sample.take(rows, self._features.names))
        return JointModel.on_sample(self._features, values, self._seed, sweeps=3, tolerance=0.02)

    @cached_property
    def _residuals(self) -> np.ndarray:
        """A column for each scored feature: standardized, cut back to three, and NaN at gaps."""
        features, values, joint = self._features, self._features.matrix(self._sample), self._joint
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


def correlations_of(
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

"""The constraints stage. Every method's fills pass through it, and leave as possible values."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, repeat
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from pyarrow import types

from impute_dask.models.constraints.discovery import FoundConstraints
from impute_dask.models.constraints.domain import Domain, NumberLine
from impute_dask.models.constraints.relations import Lookup, Relation
from impute_dask.models.constraints.rows import (
    Proposal,
    enforce_lookup,
    enforce_relations,
    placeholders,
)
from impute_dask.models.constraints.truncation import truncated
from impute_dask.stats.summary import Summary
from impute_dask.table import numbers
from impute_dask.table.arrays import is_present, set_null, value_type, working_type
from impute_dask.table.batch import Batch, Column
from impute_dask.table.edits import Edits, Fill
from impute_dask.table.expressions import parse_comparisons, quote
from impute_dask.table.literals import parse

_ROUNDING = 1e-9

Bound: TypeAlias = str | pa.Array
"""A column's name, or one fixed value."""


class Constrained(NamedTuple):
    values: pa.Array
    beyond_range: np.ndarray
    beyond_bounds: np.ndarray
    impossible: np.ndarray
    """Masks of the fills that were clipped, and of those for which no value will do."""


class Declared(NamedTuple):
    """What the recipe says of fills."""

    bounds: Mapping[str, tuple[str | None, str | None]]
    rules: Sequence[str]
    equations: Mapping[str, str]
    """For each derived column, the rule that defines it."""


class Constraints:
    """`enforce` sees whole rows and comes first. `apply` then gives each column its own type."""

    def __init__(
        self,
        types: Mapping[str, pa.DataType],
        columns: Mapping[str, Column],
        summaries: Mapping[str, Summary],
        declared: Declared,
        found: FoundConstraints,
    ) -> None:
        """`types` are those of the dataset that is filled; the rest is from the fit."""
        self._types, self._columns, self._summaries = types, columns, summaries
        self._declared, self._found = declared, found
        self._lines: dict[str, NumberLine] = {}
        self._components: dict[tuple[Any, ...], list[list[Relation]]] = {}
        self._lower: dict[str, list[Bound]] = {name: [] for name in types}
        self._upper: dict[str, list[Bound]] = {name: [] for name in types}
        sides = (self._lower, self._upper), (self._upper, self._lower)
        for name in (n for n in declared.bounds if n in types and columns[n].levels is None):
            for text, (side, opposite) in zip(declared.bounds[name], sides, strict=True):
                if text is not None and text in types:
                    side[name].append(text)
                    opposite[text].append(name)  # `start: {max: end}` bounds `end` too
                elif text is not None:
                    side[name].append(parse(text, types[name]))

    def line(self, name: str) -> NumberLine:
        if name not in self._lines:
            grid = self._found.grids.get(name)
            line = NumberLine.of(self._columns[name], self._summaries.get(name), grid)
            self._lines[name] = line or NumberLine(Domain(pa.float64(), -np.inf, np.inf, None))
        return self._lines[name]

    def enforce(
        self,
        fills: list[Fill],
        batch: Batch,
        redraw: Callable[[Batch], list[Fill]],
        readable: frozenset[str] | None,
    ) -> Edits:
        """One step's fills, so that their rows keep every relation. Found relations count only
        among the `readable` columns, if those are given."""
        names = frozenset(self._types if readable is None else readable & self._types.keys())
        filled = frozenset(batch.gaps)
        lookups = [
            replace(lookup, values={n: v for n, v in lookup.values.items() if n in names})
            for lookup in self._found.lookups
            if lookup.key in names and not filled.isdisjoint(lookup.columns)
        ]
        components = self._relations(names, filled)
        if any(fill.is_draw for fill in fills):
            fills = self._truncated(fills, batch, redraw, chain(*components), lookups)
        if not (lookups or components):
            return Edits(fills)
        proposal = self._propose(batch, fills)
        if self._declared.equations:
            proposal = self._propose(
                batch, [*fills, *placeholders([*chain(*components)], proposal)]
            )
        for lookup in lookups:
            enforce_lookup(lookup, proposal)
        for relations in components:
            enforce_relations(relations, self._lines_of(relations), proposal)
        for lookup in lookups if components else ():
            enforce_lookup(lookup, proposal)
        return proposal.edits()

    def apply(
        self,
        fill: Fill,
        read: Callable[[str], pa.Array],
    ) -> Constrained:
        """`read` gives another column's cells in the fill's rows."""
        name, values, is_draw = fill.column, fill.values, fill.is_draw
        lower, upper = (
            [read(bound) if isinstance(bound, str) else bound for bound in _closure(side, name)]
            for side in (self._lower, self._upper)
        )
        beyond_range, beyond_bounds, impossible = np.zeros((3, len(values)), bool)
        if isinstance(values, np.ndarray):
            impossible = ~np.isfinite(values)
            estimates = np.where(impossible, 0, values).astype(np.float64, copy=False)
            values, beyond_range, beyond_bounds = self._project(
                name, estimates, is_draw, lower, upper
            )
        elif fill.is_average and name in self._found.grids:
            domain = self.line(name).domain.for_averages()
            values = domain.project(numbers.floats(values)) if domain else values
        values = _cast(values, self._types[name])
        if lower or upper:
            values, is_clipped, is_empty = _clip(values, self._types[name], lower, upper)
            beyond_bounds, impossible = beyond_bounds | is_clipped, impossible | is_empty
        return Constrained(values, beyond_range, beyond_bounds, impossible)

    def _propose(self, batch: Batch, fills: list[Fill]) -> Proposal:
        def written(fill: Fill) -> pa.Array:
            return self.apply(fill, lambda other: batch[other].take(fill.rows)).values

        return Proposal(batch, fills, written)

    def _lines_of(self, relations: Iterable[Relation]) -> dict[str, NumberLine]:
        return {name: self.line(name) for relation in relations for name in relation.columns}

    def _relations(self, names: frozenset[str], filled: frozenset[str]) -> list[list[Relation]]:
        """Those that bear on the filled columns, in groups that share no filled column."""
        if (key := (names, filled)) not in self._components:
            relations = [
                Relation(text, is_exact=False, derives=name, part=part)
                for name, text in (
                    *self._declared.equations.items(),
                    *zip(repeat(None), self._declared.rules),
                )
                for part in range(len(parse_comparisons(text)))
            ]
            relations += [r for r in self._found.relations if names.issuperset(r.columns)]
            relations = [r for r in relations if not filled.isdisjoint(r.columns)]
            # `apply` keeps the bounds of a number that is in no other relation, and exactly.
            tied = {name for relation in relations for name in relation.columns}
            tied |= {name for name in filled if self._columns[name].levels is not None}
            relations += [r for r in self._bounds(filled) if not tied.isdisjoint(r.columns)]
            self._components[key] = _connected(relations, filled)
        return self._components[key]

    def _bounds(self, filled: frozenset[str]) -> Iterator[Relation]:
        """The recipe's `min` and `max`, as relations."""
        for name in (name for name in self._declared.bounds if name in self._types):
            for text, sign in zip(self._declared.bounds[name], (">=", "<="), strict=True):
                if text is None or filled.isdisjoint((name, text)):
                    continue
                if text in self._types:
                    yield Relation(f"{quote(name)} {sign} {quote(text)}")
                elif np.isfinite(bound := self.line(name).numbers(parse(text, self._types[name]))):
                    yield Relation(f"{quote(name)} {sign} {bound.item():.17g}")

    def _truncated(
        self,
        fills: list[Fill],
        batch: Batch,
        redraw: Callable[[Batch], list[Fill]],
        relations: Iterable[Relation],
        lookups: list[Lookup],
    ) -> list[Fill]:
        limits = {r.text: r for r in relations if r.is_one_hot or not r.is_equation}
        limits |= {r.text: r for r in self._bounds(frozenset(batch.gaps))}
        estimated = {fill.column for fill in fills if isinstance(fill.values, np.ndarray)}
        for name in sorted(estimated.intersection(self._found.nonnegative)):
            if not (self._lower[name] or self.line(name).domain.has_codes):
                limits[name] = Relation(f"{quote(name)} >= 0", is_found=True)
        if not (limits or lookups):
            return fills
        return truncated(
            self._propose(batch, fills),
            lambda rows: self._propose(rows, redraw(rows)),
            list(limits.values()),
            lookups,
            self._lines_of(limits.values()),
        )

    def _project(
        self,
        name: str,
        estimates: np.ndarray,
        is_draw: bool,
        lower: list[pa.Array],
        upper: list[pa.Array],
    ) -> tuple[pa.Array, np.ndarray, np.ndarray]:
        """Estimates in the column's domain, and which lay beyond its range and its bounds."""
        summary, type_ = self._summaries.get(name), working_type(self._types[name])
        no_fill = np.zeros(len(estimates), bool)
        if summary is None or not summary.observed:
            return numbers.from_floats(estimates, type_), no_fill, no_fill
        fitted = Domain.of(summary, self._columns[name].type, self._found.grids.get(name))
        # A declared value takes the place of the observed range. Clipping would bias a draw.
        is_open = [
            is_draw or not all(isinstance(bound, str) for bound in side[name])
            for side in (self._lower, self._upper)
        ]
        low, high = np.where(is_open, [-np.inf, np.inf], [fitted.low, fitted.high])
        slack = _ROUNDING * max(abs(fitted.low), abs(fitted.high))
        beyond_range = (estimates < low - slack) | (estimates > high + slack)
        domain = replace(fitted, type=type_, low=low, high=high)
        if domain.has_codes:  # no other value exists, so even a draw is clipped
            half = domain.step / 2
            beyond_range |= (estimates < fitted.low - half) | (estimates > fitted.high + half)
        if domain.levels is not None:
            floor = np.fmax.reduce(np.broadcast_arrays(-np.inf, *map(numbers.floats, lower)))
            ceiling = np.fmin.reduce(np.broadcast_arrays(np.inf, *map(numbers.floats, upper)))
            clipped = np.clip(estimates, low, high)
            beyond_bounds = (clipped < floor) | (clipped > ceiling)
            return domain.project(estimates, floor, ceiling), beyond_range, beyond_bounds
        values = domain.project(estimates)
        if not types.is_floating(type_) and type_ == fitted.type:
            # Beyond 2^53 the range itself was rounded, so it is applied again to raw values.
            ends = summary.extremes(type_)
            values = _clip(values, type_, [ends[:1]][is_open[0] :], [ends[1:]][is_open[1] :])[0]
        return values, beyond_range, no_fill


def _connected(relations: Sequence[Relation], names: frozenset[str]) -> list[list[Relation]]:
    """The connected components of the relations, as they share columns of `names`."""
    components: list[tuple[frozenset[str], list[int]]] = []
    for i, relation in enumerate(relations):
        columns = names.intersection(relation.columns)
        joined = [part for part in components if part[0] & columns]
        components = [part for part in components if not part[0] & columns]
        members = sorted([i, *(j for _, part in joined for j in part)])
        components.append((columns.union(*(part for part, _ in joined)), members))
    return [[relations[i] for i in members] for _, members in components]


def _closure(edges: Mapping[str, list[Bound]], start: str) -> list[Bound]:
    """The transitive closure: a column's bounds, their bounds, and so on."""
    names, fixed = [start], list[Bound]()
    for name in names:
        for bound in edges.get(name, []):
            if not isinstance(bound, str):
                fixed.append(bound)
            elif bound not in names:
                names.append(bound)
    return [*names[1:], *fixed]


def _cast(values: pa.Array, type_: pa.DataType) -> pa.Array:
    """A model may have been fitted on another width, scale or unit than the data now has."""
    target = working_type(type_)
    if value_type(values.type) != target:
        try:
            values = values.cast(target)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            values = numbers.from_floats(numbers.floats(values), target)
    if types.is_float16(value_type(type_)):
        return numbers.from_floats(numbers.floats(values), pa.float16()).cast(target)
    return values


def _clip(
    values: pa.Array, type_: pa.DataType, lower: list[pa.Array], upper: list[pa.Array]
) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """The values within the bounds, exactly; which moved; and where the bounds leave no value."""
    before = raw = numbers.raw(values)
    floors, is_empty = [_inward(bound, type_, +1) for bound in lower], np.zeros(len(values), bool)
    for bound, applies in floors:
        raw = np.where(applies & (raw < bound), bound, raw)
    for bound, applies in (_inward(bound, type_, -1) for bound in upper):
        raw = np.where(applies & (raw > bound), bound, raw)
    for bound, applies in floors:
        is_empty |= applies & (raw < bound)
    clipped = numbers.from_raw(raw, values.type)
    if values.null_count:  # an added row keeps its parent's gaps
        clipped = set_null(clipped, ~is_present(values))
    return clipped, raw != before, is_empty


def _inward(bound: pa.Array, type_: pa.DataType, sign: int) -> tuple[np.ndarray, np.ndarray]:
    """The bound as the column's raw values, rounded to the allowed side, and where it applies."""
    applies, type_ = is_present(bound), value_type(type_)
    if bound.type == type_:
        return numbers.raw(bound), applies
    exact = np.nan_to_num(numbers.floats(bound))
    rounded = numbers.from_floats(exact, type_)
    raw, is_outside = numbers.raw(rounded), (numbers.floats(rounded) - exact) * sign < 0
    if not is_outside.any():
        return raw, applies
    if types.is_floating(type_):
        stepped = np.nextafter(raw, raw.dtype.type(sign * np.inf))
    else:
        stepped = np.clip(raw.astype(object) + sign, *numbers.raw_range(type_))
    return np.where(is_outside, stepped, raw), applies

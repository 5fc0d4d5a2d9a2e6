"""Finds the relations that every observed row keeps.

Candidates come from a sample. Each must be too unlikely to hold by chance, among all that were
tried, and is then checked on every row.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import field
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from impute_dask.models.constraints.domain import Domain, NumberLine, ValueGrid
from impute_dask.models.constraints.equations import (
    MIN_ROWS,
    find_equations,
    sampled_matrix,
)
from impute_dask.models.constraints.relations import Lookup, Relation, Values
from impute_dask.stats.data import Data
from impute_dask.stats.summary import Summary
from impute_dask.table.arrays import contiguous, decoded, is_present, working_type
from impute_dask.table.batch import Batch, Column, Kind
from impute_dask.table.expressions import quote
from impute_dask.table.hashing import hash_rows
from impute_dask.table.stored import stored

MAX_COLUMNS = 400
MAX_INEQUALITIES = 500
MAX_KEYS = 200_000
_FALSE_DISCOVERIES = 0.01
"""The chance of any false relation of one kind (Bonferroni's correction)."""
# The rest are rules of thumb.
_LOOKUP_ROWS, _SCREENING_ROWS = 8_000, 64
_SPAN, _MIN_SKEWNESS = 30, 2
_MIN_ROWS_PER_NUMBER = 5
"""A number with fewer rows for each value would link single people's values as a lookup's key."""


@stored("found-constraints", "grids relations lookups nonnegative skewed")
class FoundConstraints:
    grids: dict[str, ValueGrid] = field(default_factory=dict)
    relations: list[Relation] = field(default_factory=list)
    lookups: list[Lookup] = field(default_factory=list)
    nonnegative: list[str] = field(default_factory=list)
    skewed: list[str] = field(default_factory=list)
    """The positive numbers that models should see as logarithms."""


def find_constraints(
    data: Data, sample: Batch, related: Sequence[str], filled: Collection[str]
) -> FoundConstraints:
    """The grids of the `filled` and the `related` columns, and the relations among the latter
    that involve a filled one. `sample` has all these columns."""
    names = [name for name in data.columns if name in related or name in filled]
    summaries = {name: s for name, s in data.summaries(names).items() if s.observed}
    columns = {name: data.columns[name] for name in summaries}
    grids = {
        name: grid
        for name, column in columns.items()
        if column.is_numeric and _is_plain_number(working_type(column.type))
        if (grid := ValueGrid.find(name, summaries[name], sample[name]))
    }
    varying = [n for n, s in summaries.items() if s.levels is None or len(s.levels.counts) > 1]
    varying = sorted(sorted(set(varying) & set(related)), key=lambda name: name not in filled)[
        :MAX_COLUMNS
    ]
    lines = {
        name: line
        for name, column in columns.items()
        if name in varying and (column.is_numeric or types.is_boolean(working_type(column.type)))
        if (line := NumberLine.of(column, summaries[name], grids.get(name)))
    }
    domains = {name: line.domain for name, line in lines.items()}
    values = {name: line.numbers(sample[name]) for name, line in lines.items()}
    with np.errstate(all="ignore"):
        relations = [*_one_hot_groups(values), *find_equations(values, domains)]
    relations += _inequalities(values, domains, [r for r in relations if r.is_equation])
    relations = [r for r in relations if any(name in filled for name in r.columns)]
    dependencies = {
        key: dependents
        for key, dependents in _dependencies(sample, varying, columns, summaries)
        if any(name in filled for name in (key, *dependents))
    }
    check = partial(_check, relations, lines, dependencies)
    read = [name for r in relations for name in r.columns]
    read += [name for key, dependents in dependencies.items() for name in (key, *dependents)]
    is_whole = len(sample) == data.rows or not read
    is_broken, tables = check(sample) if is_whole else data.reduce(check, _merge_checks, read)
    relations = [
        relation for relation, broken in zip(relations, is_broken, strict=True) if not broken
    ]
    lookups = [_lookup(key, table) for key, table in tables.items() if table.num_columns > 2]
    amounts = [name for name in lines if columns[name].kind == Kind.NUMBER]
    # A model finds the terms of a sum only on their own scale.
    summed = {name for r in relations if r.is_equation and r.is_sum for name in r.columns}
    return FoundConstraints(
        grids,
        relations,
        sorted(lookups, key=lambda lookup: -len(lookup.keys)),
        [name for name in amounts if domains[name].low >= 0],
        [n for n in amounts if n not in summed and domains[n].low > 0 and _is_skewed(values[n])],
    )


def _is_skewed(values: np.ndarray) -> bool:
    """Whether positive values span orders of magnitude, and their logarithms are more symmetric."""
    values = values[:: max(len(values) // _LOOKUP_ROWS, 1)]
    if len(values := values[~np.isnan(values)]) < 2 * MIN_ROWS:
        return False
    low, high = np.quantile(values, [0.05, 0.95])
    if high <= _SPAN * low:
        return False
    centred = (part - part.mean() for part in (values / values.max(), np.log(values)))
    plain, logged = (np.mean(part**3) / np.mean(part**2) ** 1.5 for part in centred)
    return bool(plain > max(_MIN_SKEWNESS, 3 * abs(logged)))


def _is_plain_number(type_: pa.DataType) -> bool:
    return types.is_integer(type_) or types.is_floating(type_)


def _complete(matrix: np.ndarray) -> np.ndarray:
    return matrix[~np.isnan(matrix).any(axis=1)]


def _one_hot_groups(values: Values) -> Iterator[Relation]:
    """Binary columns of which exactly one, or at most one, is set: a greedy clique search."""
    is_binary = {n: not ((v > 1) | (v % 1 > 0) | (v < 0)).any() for n, v in _heads(values).items()}
    names = [n for n in values if is_binary[n] and np.isin(values[n], (0, 1)).sum() > MIN_ROWS]
    names = [n for n in names if np.nanmax(values[n]) == 1 and np.nanmin(values[n]) == 0]
    if len(names) < 2:
        return
    matrix = sampled_matrix(values, names)
    ones, present = (matrix == 1).astype(np.float32), (~np.isnan(matrix)).astype(np.float32)
    together, shares = ones.T @ ones, np.nanmean(matrix, axis=0)
    expected, free = (present.T @ present) * np.outer(shares, shares), list(range(len(names)))
    while free:
        group = [free.pop(0)]
        for j in free:
            group += [j] if not together[j, group].any() else []
        # Independent columns would be set together a Poisson number of times.
        surprise = np.triu(expected[np.ix_(group, group)], 1).sum()
        if surprise > np.log(len(names) ** 2 / _FALSE_DISCOVERIES):
            totals = _complete(matrix[:, group]).sum(axis=1)
            sign = "==" if len(totals) >= MIN_ROWS and totals.all() else "<="
            total = " + ".join(quote(names[j]) for j in group)
            yield Relation(f"{total} {sign} 1", is_found=True, is_one_hot=True)
            free = [j for j in free if j not in group]


def _heads(values: Values) -> Values:
    return {name: cells[:_SCREENING_ROWS] for name, cells in values.items()}


def _inequalities(
    values: Values, domains: Mapping[str, Domain], equations: Sequence[Relation]
) -> list[Relation]:
    """Pairs of which one is never above the other, although that would often be so by chance."""
    names, scored = list(values), []
    if len(names) < 2:
        return []
    head = sampled_matrix(values, names, _SCREENING_ROWS)
    is_time = np.array([types.is_temporal(domains[name].type) for name in names])
    lows, highs = np.array([(domains[name].low, domains[name].high) for name in names]).T
    is_candidate = ~(head[:, :, None] > head[:, None, :]).any(axis=0) & (highs[:, None] > lows)
    is_candidate &= (is_time[:, None] == is_time) & ~np.eye(len(names), dtype=bool)
    tied = [set(relation.columns) for relation in equations if len(relation.columns) == 2]
    for pair in ([names[j] for j in at] for at in np.argwhere(is_candidate)):
        if set(pair) in tied or (values[pair[0]] > values[pair[1]]).any():
            continue
        low, high = _complete(sampled_matrix(values, pair)).T
        # The chance that the columns would be out of order in a row, if they were independent.
        chance = np.searchsorted(np.sort(high), np.sort(low)).sum() / max(len(low), 1) ** 2
        surprise = -len(low) * np.log1p(-chance)
        if surprise > np.log(len(names) * (len(names) - 1) / _FALSE_DISCOVERIES):
            sign = "<=" if (low == high).any() else "<"
            scored.append((-surprise, f" {sign} ".join(map(quote, pair))))
    return [Relation(text, is_found=True) for _, text in sorted(scored)[:MAX_INEQUALITIES]]


def _dependencies(
    sample: Batch,
    names: Sequence[str],
    columns: Mapping[str, Column],
    summaries: Mapping[str, Summary],
) -> Iterator[tuple[str, list[str]]]:
    """Each key with the columns that agree wherever it does, far more often than by chance."""

    def is_key(name: str) -> bool:
        levels, rows = summaries[name].levels, summaries[name].observed
        is_code = levels is not None and _MIN_ROWS_PER_NUMBER * len(levels.counts) <= rows
        return is_code or not columns[name].is_numeric

    if not (keys := list(filter(is_key, names))):
        return
    rows = sample.take(np.arange(0, len(sample), max(len(sample) // _LOOKUP_ROWS, 1)), names)
    hashes = np.column_stack([hash_rows([rows[name]], len(rows)) for name in names])
    present = np.column_stack([is_present(rows[name]) for name in names])
    threshold = np.log(len(keys) * len(names) / _FALSE_DISCOVERIES)
    for k in map(names.index, keys):
        order = np.flatnonzero(present[:, k])
        order = order[np.argsort(hashes[order, k], kind="stable")]
        is_pair = hashes[order[1:], k] == hashes[order[:-1], k]
        first, second = order[:-1][is_pair], order[1:][is_pair]
        a, b = (at[:: max(len(at) // _SCREENING_ROWS, 1)] for at in (first, second))
        differs = ((hashes[a] != hashes[b]) & present[a] & present[b]).any(axis=0)
        dependents = []
        for j in (j for j in np.flatnonzero(~differs).tolist() if j != k):
            known = order[present[order, j]]
            repeats = np.flatnonzero(hashes[known[1:], k] == hashes[known[:-1], k])
            cells = hashes[known[repeats], j]
            if len(cells) and (cells == hashes[known[repeats + 1], j]).all():
                shares = np.unique(cells, return_counts=True)[1] / len(cells)
                if -len(cells) * np.log(shares @ shares) > threshold:
                    dependents.append(names[j])
        if dependents:
            yield names[k], dependents


Checked = tuple[np.ndarray, dict[str, pa.Table]]
"""Which relations some row breaks. For each key: its values, their rows, and the columns that
depend on them as far as these rows tell."""


def _check(
    relations: Sequence[Relation],
    lines: Mapping[str, NumberLine],
    dependencies: Mapping[str, list[str]],
    batch: Batch,
) -> Checked:
    values = {n: lines[n].numbers(batch[n]) for n in {n for r in relations for n in r.columns}}
    domains, tables = {name: line.domain for name, line in lines.items()}, {}
    for key, dependents in dependencies.items():
        cells = [decoded(batch[key]), np.ones(len(batch), np.int64)]
        cells += [decoded(batch[name]) for name in dependents]
        table = pa.table(cells, ["key", "rows", *(f"={name}" for name in dependents)])
        tables[key] = _by_key(table.filter(is_present(batch[key])))
    return np.array([r.violations(values, domains).any() for r in relations], bool), tables


def _merge_checks(parts: list[Checked]) -> Checked:
    tables = {}
    for key, first in parts[0][1].items():
        names = [n for n in first.column_names if all(n in t[key].column_names for _, t in parts)]
        tables[key] = _by_key(pa.concat_tables(t[key].select(names) for _, t in parts))
    return np.any([is_broken for is_broken, _ in parts], axis=0), tables


def _by_key(table: pa.Table) -> pa.Table:
    """One row for each key, without the columns that have two values at some key."""
    encoded = pc.dictionary_encode(contiguous(table["key"]))
    keys, index = encoded.dictionary, encoded.indices.to_numpy()
    columns = {"key": keys, "rows": np.bincount(index, table["rows"].to_numpy()).astype(np.int64)}
    if len(keys) > MAX_KEYS:
        return pa.table(columns)[:0]
    for name in table.column_names[2:]:
        cells, examples = contiguous(table[name]), np.full(len(keys), -1)
        rows = np.flatnonzero(is_present(cells))
        examples[index[rows]] = rows
        if cells.take(rows).equals(cells.take(examples[index[rows]])):
            columns[name] = cells.take(pa.array(examples, mask=examples < 0))
    return pa.table(columns)


def _lookup(key: str, table: pa.Table) -> Lookup:
    table = table.take(pc.sort_indices(table, [("rows", "descending"), ("key", "ascending")]))
    values = {name[1:]: contiguous(table[name]) for name in table.column_names[2:]}
    return Lookup(key, contiguous(table["key"]), values)

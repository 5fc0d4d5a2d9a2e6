"""Finds the relations that every observed row keeps.

Candidates come from a sample. Each must be too unlikely to hold by chance, among all that were
tried, and is then checked on every row.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import field, replace
from functools import partial
from itertools import chain, combinations, product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from impute_dask.models.constraints.domain import Domain, NumberLine, ValueGrid
from impute_dask.models.constraints.relations import Lookup, Relation, Values
from impute_dask.stats.data import Data
from impute_dask.stats.summary import Summary
from impute_dask.table.arrays import contiguous, decoded, is_present, working_type
from impute_dask.table.batch import Batch, Column, Kind
from impute_dask.table.expressions import quote
from impute_dask.table.hashing import hash_rows
from impute_dask.table.stored import stored

MAX_COLUMNS = 400
MAX_TERMS = 12
MAX_INEQUALITIES = 500
MAX_KEYS = 200_000
_FALSE_DISCOVERIES = 0.01
"""The chance of any false relation of one kind (Bonferroni's correction)."""
# The rest are rules of thumb.
_SEARCH_ROWS, _LOOKUP_ROWS, _SCREENING_ROWS = 1_000, 8_000, 64
_MIN_ROWS = 12
_MIN_GAIN = 0.05
"""The share of the residual variance that one more term must explain."""
_MAX_RESIDUAL = 0.03
"""In standard deviations. Rounding that is any coarser leaves no identity to speak of."""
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
        relations = [*_one_hot_groups(values), *_equations(values, domains)]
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
    if len(values := values[~np.isnan(values)]) < 2 * _MIN_ROWS:
        return False
    low, high = np.quantile(values, [0.05, 0.95])
    if high <= _SPAN * low:
        return False
    centred = (part - part.mean() for part in (values / values.max(), np.log(values)))
    plain, logged = (np.mean(part**3) / np.mean(part**2) ** 1.5 for part in centred)
    return bool(plain > max(_MIN_SKEWNESS, 3 * abs(logged)))


def _is_plain_number(type_: pa.DataType) -> bool:
    return types.is_integer(type_) or types.is_floating(type_)


def _matrix(values: Values, names: Sequence[str], rows: int | None = None) -> np.ndarray:
    """A column for each name, and about so many evenly spaced rows."""
    stride = max(len(values[names[0]]) // rows, 1) if rows else 1
    return np.column_stack([values[name][::stride] for name in names])


def _complete(matrix: np.ndarray) -> np.ndarray:
    return matrix[~np.isnan(matrix).any(axis=1)]


def _one_hot_groups(values: Values) -> Iterator[Relation]:
    """Binary columns of which exactly one, or at most one, is set: a greedy clique search."""
    is_binary = {n: not ((v > 1) | (v % 1 > 0) | (v < 0)).any() for n, v in _heads(values).items()}
    names = [n for n in values if is_binary[n] and np.isin(values[n], (0, 1)).sum() > _MIN_ROWS]
    names = [n for n in names if np.nanmax(values[n]) == 1 and np.nanmin(values[n]) == 0]
    if len(names) < 2:
        return
    matrix = _matrix(values, names)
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
            sign = "==" if len(totals) >= _MIN_ROWS and totals.all() else "<="
            total = " + ".join(quote(names[j]) for j in group)
            yield Relation(f"{total} {sign} 1", is_found=True, is_one_hot=True)
            free = [j for j in free if j not in group]


def _heads(values: Values) -> Values:
    return {name: cells[:_SCREENING_ROWS] for name, cells in values.items()}


def _equations(values: Values, domains: Mapping[str, Domain]) -> Iterator[Relation]:
    """Sums, and on the logarithms products and ratios, that hold up to rounding."""
    names, tried = list(values), set[tuple[bool, frozenset[int]]]()
    matrix = _matrix(values, names, _SEARCH_ROWS) if len(names) > 1 else np.zeros((0, 0))
    searched = dict(zip(names, matrix.T, strict=False))
    for is_product in (False, True) if len(matrix) >= _MIN_ROWS else ():
        scaled = np.log(np.where(matrix == 0, np.nan, np.abs(matrix))) if is_product else matrix
        for members in chain(_sparse_fits(scaled), _eliminations(tried, is_product)):
            if not tried.isdisjoint({(is_product, key := frozenset(members)), (False, key)}):
                continue
            rows = ~np.isnan(scaled[:, members]).any(axis=1)
            forms = (
                _equation({names[j]: matrix[rows, j] for j in at}, scaled[rows][:, at], is_product)
                for at in ([members, members[::-1]] if len(members) == 2 else [members])
            )
            exact = min(filter(None, forms), key=lambda form: len(form.text), default=None)
            for relation in (exact, replace(exact, is_exact=False)) if exact else ():
                if not any(relation.violations(v, domains).any() for v in (searched, values)):
                    tried.add((is_product, key))
                    yield relation
                    break


def _eliminations(found: set[tuple[bool, frozenset[int]]], is_product: bool) -> Iterator[list[int]]:
    """The columns that are left if the shared terms of two equations cancel. A greedy search
    finds only one of the equations that a column is in."""
    known = sorted(sorted(members) for kind, members in found if kind == is_product)
    for first, second in combinations(map(set, known), 2):
        if len(first & second) > 1 and 1 < len(first ^ second) <= max(len(first), len(second)):
            yield sorted(first ^ second)


def _sparse_fits(matrix: np.ndarray) -> Iterator[list[int]]:
    """Sets of columns with almost no residual, by orthogonal matching pursuit (Pati et al., 1993)
    from every column at once. Each fit uses the rows that have all of its columns."""
    present = ~np.isnan(matrix)
    counts = np.maximum(present.sum(axis=0), 1)
    x = np.where(present, matrix - np.nansum(matrix, axis=0) / counts, 0)
    x = np.nan_to_num(x / np.sqrt(np.sum(x**2, axis=0) / counts), posinf=0, neginf=0)
    has, residuals, valid = present.astype(float), x.copy(), present.astype(float)
    members = {j: [j] for j in np.flatnonzero(x.any(axis=0)).tolist()}
    variances, x_squared = np.ones(x.shape[1]), x**2
    for _ in range(MAX_TERMS - 1):
        r, v = residuals[:, list(members)].T, valid[:, list(members)].T
        rows, sum_r, sum_x = v @ has, r @ has, v @ x
        scores = (r @ x - sum_r * sum_x / rows) ** 2
        scores /= (r**2 @ has - sum_r**2 / rows) * (v @ x_squared - sum_x**2 / rows + 1e-9)
        scores = np.nan_to_num(scores * (rows >= _MIN_ROWS), posinf=0)
        for (j, chosen), row in zip(list(members.items()), scores, strict=True):
            row[chosen] = -1
            chosen.append(int(row.argmax()))
            valid[:, j] *= has[:, chosen[-1]]
            is_valid = valid[:, j] > 0
            terms = x[:, chosen][is_valid]
            if row.max() <= 0 or len(terms) < _MIN_ROWS + 2 * len(chosen):
                del members[j]
                continue
            residuals[:, j] = 0
            slopes, residuals[is_valid, j] = _regress(terms)
            before, variances[j] = variances[j], np.mean(residuals[is_valid, j] ** 2)
            if variances[j] < _MAX_RESIDUAL**2:
                # A term counts if it is far larger than what is left.
                sizes = np.abs(slopes) * terms[:, 1:].std(axis=0)
                matters = sizes > 3 * np.sqrt(variances[j]) + 1e-7
                yield [j, *np.array(chosen[1:])[matters].tolist()]
            if not 1e-14 < variances[j] < (1 - _MIN_GAIN) * before:
                del members[j]
        if not members:
            return


def _regress(terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Least squares of the first column on the others: the slopes and the residuals."""
    centred = terms - terms.mean(axis=0)
    gram = centred.T @ centred
    ridge = np.diag(1e-14 * np.diag(gram)[1:] + 1e-300)
    slopes = np.linalg.solve(gram[1:, 1:] + ridge, gram[1:, 0])
    return slopes, centred[:, 0] - centred[:, 1:] @ slopes


def _equation(terms: Values, scaled: np.ndarray, is_product: bool) -> Relation | None:
    """The fit in the simplest numbers that do about as well as any."""
    # So few distinct rows would fit any equation.
    if len(terms) < 2 or len(np.unique(scaled, axis=0)) < len(terms) + 4:
        return None
    # The total, or the product, goes on the left: it is the one whose sign no other shares.
    weights = np.append(-1, _regress(scaled)[0])
    first = int(np.argmin([np.sum(weights * weight > 0) for weight in weights]))
    order = [first, *sorted(set(range(len(terms))) - {first}, key=list(terms).__getitem__)]
    (result, *names), slopes = [list(terms)[j] for j in order], _regress(scaled[:, order])[0]
    if not (np.isfinite(slopes).all() and np.isfinite(1 / slopes).all()):
        return None
    inputs, candidates = np.column_stack([terms[name] for name in names]), []
    for digits, has_constant in product((1, 2, 3, 4, 6, 8, 11, 15), (False, True)):
        if is_product:
            powers = np.rint(2 * slopes) / 2
            factor = np.median(terms[result] / np.prod(inputs**powers, axis=1))
            if (
                not (np.isfinite(factor) and factor and powers.all())
                or np.abs(powers - slopes).max() > 0.02
            ):
                return None
            # No side divides, so that the equation also holds where a factor is zero.
            left = _product([result, *names], np.append(1, -powers))
            right = _scaled(
                _product(names, powers), _simplest(factor, digits) if has_constant else 1
            )
        else:
            simple = np.array([_simplest(slope, digits) for slope in slopes])
            constant = float(f"{np.mean(terms[result] - inputs @ simple):.{digits}g}")
            left, right = quote(result), _sum(names, simple, constant * has_constant)
        candidates.append(Relation(f"{left} == {right}", is_found=True))
    errors = np.array([np.abs(relation.residual(terms)).max() for relation in candidates])
    allowed = 2 * errors.min() + 1e-12 * np.abs(terms[result]).max()
    return candidates[int(np.argmax(errors <= allowed))] if np.isfinite(allowed) else None


def _simplest(number: float, digits: int) -> float:
    """Rounded to so many digits, or else its reciprocal is, as in 1 / 60."""
    direct, inverse = float(f"{number:.{digits}g}"), 1 / float(f"{1 / number:.{digits}g}")
    return direct if abs(direct - number) <= 1.01 * abs(inverse - number) else inverse


def _scaled(text: str, factor: float) -> str:
    if factor and len(f"{1 / factor:.15g}") < len(f"{factor:.15g}") - 4:
        return f"{text} / {1 / factor:.15g}"
    return text if factor == 1 else f"{factor:.15g} * {text}"


def _sum(names: Sequence[str], weights: np.ndarray, constant: float) -> str:
    terms = sorted(zip(names, weights.tolist(), strict=True), key=lambda term: term[1] < 0)
    parts = [f"{'+' if w > 0 else '-'} {_scaled(quote(name), abs(w))}" for name, w in terms]
    parts += [f"{'+' if constant > 0 else '-'} {abs(constant):.15g}"] if constant else []
    return " ".join(parts).removeprefix("+ ")


def _product(names: Sequence[str], powers: np.ndarray) -> str:
    """Of the factors with a positive power."""
    terms = ((name, power) for name, power in zip(names, powers.tolist(), strict=True) if power > 0)
    return " * ".join(quote(name) + f" ** {power:g}" * (power != 1) for name, power in terms) or "1"


def _inequalities(
    values: Values, domains: Mapping[str, Domain], equations: Sequence[Relation]
) -> list[Relation]:
    """Pairs of which one is never above the other, although that would often be so by chance."""
    names, scored = list(values), []
    if len(names) < 2:
        return []
    head = _matrix(values, names, _SCREENING_ROWS)
    is_time = np.array([types.is_temporal(domains[name].type) for name in names])
    lows, highs = np.array([(domains[name].low, domains[name].high) for name in names]).T
    is_candidate = ~(head[:, :, None] > head[:, None, :]).any(axis=0) & (highs[:, None] > lows)
    is_candidate &= (is_time[:, None] == is_time) & ~np.eye(len(names), dtype=bool)
    tied = [set(relation.columns) for relation in equations if len(relation.columns) == 2]
    for pair in ([names[j] for j in at] for at in np.argwhere(is_candidate)):
        if set(pair) in tied or (values[pair[0]] > values[pair[1]]).any():
            continue
        low, high = _complete(_matrix(values, pair)).T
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

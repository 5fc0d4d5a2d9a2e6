"""Finds the sums, products and ratios that hold in a sample. The limits are rules of thumb."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, combinations, product

import numpy as np

from impute_dask.models.constraints.domain import Domain
from impute_dask.models.constraints.relations import Relation, Values
from impute_dask.table.expressions import quote

MAX_TERMS = 12
_SEARCH_ROWS = 1_000
MIN_ROWS = 12
_MIN_GAIN = 0.05
"""The share of the residual variance that one more term must explain."""
_MAX_RESIDUAL = 0.03
"""In standard deviations. Rounding that is any coarser leaves no identity to speak of."""


def sampled_matrix(values: Values, names: Sequence[str], rows: int | None = None) -> np.ndarray:
    """A column for each name, and about so many evenly spaced rows."""
    stride = max(len(values[names[0]]) // rows, 1) if rows else 1
    return np.column_stack([values[name][::stride] for name in names])


def find_equations(values: Values, domains: Mapping[str, Domain]) -> Iterator[Relation]:
    """Sums, and on the logarithms products and ratios, that hold up to rounding."""
    names, tried = list(values), set[tuple[bool, frozenset[int]]]()
    matrix = sampled_matrix(values, names, _SEARCH_ROWS) if len(names) > 1 else np.zeros((0, 0))
    searched = dict(zip(names, matrix.T, strict=False))
    for is_product in (False, True) if len(matrix) >= MIN_ROWS else ():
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
        scores = np.nan_to_num(scores * (rows >= MIN_ROWS), posinf=0)
        for (j, chosen), row in zip(list(members.items()), scores, strict=True):
            row[chosen] = -1
            chosen.append(int(row.argmax()))
            valid[:, j] *= has[:, chosen[-1]]
            is_valid = valid[:, j] > 0
            terms = x[:, chosen][is_valid]
            if row.max() <= 0 or len(terms) < MIN_ROWS + 2 * len(chosen):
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

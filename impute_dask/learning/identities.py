"""Exact linear dependencies between columns, such as change = after - before."""

from collections.abc import Sequence

import numpy as np

from impute_dask.learning.features import Features
from impute_dask.learning.linear import Linear
from impute_dask.table.stored import stored

_MOST_TERMS = 6
_LEAST_ROWS = 20
_FIRST_ROWS = 200
_ROUNDS = 20
_EXACT = 1e-5
"""In standard deviations: above the rounding of 32-bit floats, far below any real noise."""


@stored("identity")
class Identity:
    """The weighted sum of some features is a constant."""

    features: np.ndarray
    weights: np.ndarray
    constant: float

    def solve(self, values: np.ndarray, term: int, rows: np.ndarray) -> None:
        """Set one term of the rows from the others."""
        others = np.arange(len(self.features)) != term
        rest = self.weights[others] @ values[np.ix_(self.features[others], rows)]
        values[self.features[term], rows] = (self.constant - rest) / self.weights[term]


def named(identities: Sequence[Identity], features: Features) -> list[list[str]]:
    return [[features[j].name for j in identity.features] for identity in identities]


def derive(identities: Sequence[Identity], values: np.ndarray) -> None:
    """Fill in place each gap that is the only one in an identity."""
    for identity in identities:
        is_gap = np.isnan(values[identity.features])
        is_alone = is_gap.sum(axis=0) == 1
        for term, gaps in enumerate(is_gap):
            identity.solve(values, term, np.flatnonzero(gaps & is_alone))


def restore(identities: Sequence[Identity], values: np.ndarray, was_gap: np.ndarray) -> None:
    """After a model has filled all gaps, derive one term of each identity from the others."""
    is_free = was_gap.copy()
    for identity in identities:
        for term, feature in enumerate(identity.features):
            rows = np.flatnonzero(is_free[feature])
            identity.solve(values, term, rows)
            is_free[np.ix_(identity.features, rows)] = False


def reconcile(identities: Sequence[Identity], values: np.ndarray, errors: np.ndarray) -> None:
    """Move guesses onto the identities, each by as much as its standard error allows."""
    for identity in list(identities) * (1 if len(identities) == 1 else _ROUNDS):
        weights, terms = identity.weights[:, None], identity.features
        shares = weights * errors[terms] ** 2
        total = np.sum(weights * shares, axis=0)
        excess = np.sum(weights * values[terms], axis=0) - identity.constant
        values[terms] -= shares * excess / np.where(total > 0, total, np.inf)


def find_identities(linear: Linear, values: np.ndarray) -> list[Identity]:
    """Try each well-predicted number against its strongest predictors, on rows that have them."""
    features, found = linear.features, {}
    centers, scales = features.centers, features.scales
    standard = (values - centers[:, None]) / scales[:, None]
    for block in linear.blocks:
        numeric = block.features[block.weights != 0].astype(int)
        dimensions = block.starts[:-1][block.weights != 0]
        precision = block.precision[np.ix_(dimensions, dimensions)]
        for j in np.flatnonzero(1 / np.diag(precision) < 0.1 + 4 * block.ridge):
            strongest = [k for k in np.argsort(-np.abs(precision[j])) if k != j][:_MOST_TERMS]
            if (fit := _fewest_terms(standard, numeric[j], numeric[strongest])) is not None:
                terms, slopes, intercept = fit
                members = np.append(numeric[j], terms)
                weights = np.append(1.0, -slopes) / scales[members]
                constant = float(intercept + weights @ centers[members])
                found[frozenset(members.tolist())] = Identity(members, weights, constant)
    return list(found.values())


def _fewest_terms(
    standard: np.ndarray, feature: int, candidates: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float] | None:
    for count in range(1, len(candidates) + 1):
        if (fit := _exact_fit(standard, feature, candidates[:count])) is not None:
            terms = candidates[:count][np.abs(fit[0]) > 10 * _EXACT]
            fit = _exact_fit(standard, feature, terms) if len(terms) else None
            return None if fit is None else (terms, *fit)
    return None


def _exact_fit(
    standard: np.ndarray, feature: int, terms: np.ndarray
) -> tuple[np.ndarray, float] | None:
    # The first rows are enough to refute nearly every candidate.
    for length in (_FIRST_ROWS, None):
        rows = standard[np.append(feature, terms), :length]
        rows = rows[:, ~np.isnan(rows).any(axis=0)]
        design = np.column_stack([rows[1:].T, np.ones(rows.shape[1])])
        solution = np.linalg.lstsq(design, rows[0])[0]
        if np.abs(design @ solution - rows[0]).max(initial=0) >= _EXACT:
            return None
    is_telling = rows.shape[1] >= _LEAST_ROWS and rows[0].std() >= 0.01
    return (solution[:-1], solution[-1]) if is_telling else None

"""Finds the identities of a sample."""

import numpy as np

from impute_dask.learning.gaussian.linear import Linear
from impute_dask.learning.identities.identity import Identity
from impute_dask.statistics.data import Data
from impute_dask.statistics.domain import Domain

_MOST_TERMS = 6
_LEAST_ROWS = 20
_FIRST_ROWS = 200
_EXACT = 1e-5
"""In standard deviations: above the rounding of 32-bit floats, far below any real noise."""


def find_identities(linear: Linear, values: np.ndarray, data: Data) -> list[Identity]:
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
                domains = {k: _domain(data, features[k].name) for k in members.tolist()}
                found[frozenset(domains)] = Identity(members, weights, constant, domains)
    return list(found.values())


def _domain(data: Data, name: str) -> Domain:
    return Domain.of(data.summaries([name])[name], data.columns[name].type)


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

"""Exact linear identities between columns, such as change = after - before: how they are found
in a sample, and kept true in the fills."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from pyarrow import types

from impute_dask.models.constraints.domain import Domain
from impute_dask.models.features import Features
from impute_dask.models.gaussian.joint import JointModel
from impute_dask.stats.data import Data
from impute_dask.table import numbers
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Fill
from impute_dask.table.stored import stored

REASON = "set by an exact identity"
_MAX_TERMS = 6
_MIN_ROWS = 20
_SCREENING_ROWS = 200
_EXACT = 1e-5
"""In standard deviations: above the rounding of 32-bit floats, far below any real noise."""
_ROUNDING = 1e-9
_PROJECTIONS = 20


@stored("identity", "features weights constant domains")
class Identity:
    """The weighted sum of some features is a constant."""

    features: np.ndarray
    weights: np.ndarray
    constant: float
    domains: dict[int, Domain]
    """By feature."""

    def solve(self, values: np.ndarray, term: int, rows: np.ndarray) -> None:
        """Set one term of the rows from the others."""
        others = np.arange(len(self.features)) != term
        rest = self.weights[others] @ values[np.ix_(self.features[others], rows)]
        values[self.features[term], rows] = (self.constant - rest) / self.weights[term]


def named(identities: Sequence[Identity], features: Features) -> list[list[str]]:
    return [[features[j].name for j in identity.features] for identity in identities]


def derive(identities: Sequence[Identity], values: np.ndarray) -> bool:
    """Fill in place each gap that is the only one in an identity. Tells whether there was any."""
    has_derived = False
    for identity in identities:
        is_gap = np.isnan(values[identity.features])
        is_alone = is_gap.sum(axis=0) == 1
        for term, gaps in enumerate(is_gap):
            identity.solve(values, term, rows := np.flatnonzero(gaps & is_alone))
            has_derived |= not np.isnan(values[identity.features[term], rows]).all()
    return has_derived


def restore(identities: Sequence[Identity], values: np.ndarray, was_gap: np.ndarray) -> None:
    """After a model has filled all gaps, derive one term of each identity from the others."""
    is_free = was_gap.copy()
    for identity in identities:
        for term, feature in enumerate(identity.features):
            rows = np.flatnonzero(is_free[feature])
            identity.solve(values, term, rows)
            is_free[np.ix_(identity.features, rows)] = False


def reconcile(identities: Sequence[Identity], values: np.ndarray, errors: np.ndarray) -> None:
    """Data reconciliation: project estimates onto the identities by weighted least squares, so
    that each moves in proportion to its variance. Several identities take turns (Kaczmarz)."""
    for identity in list(identities) * (1 if len(identities) == 1 else _PROJECTIONS):
        weights, terms = identity.weights[:, None], identity.features
        # Weighted, each term is of the order of one, whatever its unit.
        shares = (weights * errors[terms]) ** 2
        total = shares.sum(axis=0)
        excess = np.sum(weights * values[terms], axis=0) - identity.constant
        values[terms] -= shares * excess / np.where(total > 0, total, np.inf) / weights


def binds(identities: Sequence[Identity], features: Features) -> bool:
    """Whether some identity ties predictors, and so constrains a row that has none of them."""
    return any(features.predicts[identity.features].all() for identity in identities)


def find_identities(linear: JointModel, values: np.ndarray, data: Data) -> list[Identity]:
    """Regress each well-predicted number on its strongest predictors, and keep the exact fits."""
    features, result = linear.features, {}
    centers, scales = features.centers, features.scales
    standard = (values - centers[:, None]) / scales[:, None]
    for block in linear.blocks:
        numeric = block.features[block.weights != 0].astype(int)
        dimensions = block.starts[:-1][block.weights != 0]
        precision = block.precision[np.ix_(dimensions, dimensions)]
        for j in np.flatnonzero(1 / np.diag(precision) < 0.1 + 4 * block.ridge):
            strongest = [k for k in np.argsort(-np.abs(precision[j])) if k != j][:_MAX_TERMS]
            if (fit := _fewest_terms(standard, numeric[j], numeric[strongest])) is not None:
                terms, slopes, intercept = fit
                members = np.append(numeric[j], terms)
                weights = np.append(1.0, -slopes) / scales[members]
                constant = float(intercept + weights @ centers[members])
                domains = {k: _domain(data, features[k].name) for k in members.tolist()}
                result[frozenset(domains)] = Identity(members, weights, constant, domains)
    return list(result.values())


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
    for length in (_SCREENING_ROWS, None):
        rows = standard[np.append(feature, terms), :length]
        rows = rows[:, ~np.isnan(rows).any(axis=0)]
        design = np.column_stack([rows[1:].T, np.ones(rows.shape[1])])
        solution = np.linalg.lstsq(design, rows[0])[0]
        if np.abs(design @ solution - rows[0]).max(initial=0) >= _EXACT:
            return None
    is_informative = rows.shape[1] >= _MIN_ROWS and rows[0].std() >= 0.01
    return (solution[:-1], solution[-1]) if is_informative else None


def enforce_identities(
    identities: Sequence[Identity], features: Features, batch: Batch, fills: list[Fill]
) -> list[Fill]:
    """The fills, with final values wherever an identity ties them to the rest of their row.

    One gap after another takes a value that its column can hold, and whatever then follows from an
    identity is derived. So a derived value need not be one that was observed.
    """
    domains = {j: domain for identity in identities for j, domain in identity.domains.items()}
    terms = {features[j].name: j for j in domains}
    if not (tied := [fill for fill in fills if fill.column in terms]):
        return fills
    values, estimates = np.full((2, max(domains) + 1, len(batch)), np.nan)
    for name, j in terms.items():
        if features[j].predicts:
            features[j].encode(batch[name], values[j])
    for fill in tied:
        estimates[terms[fill.column], fill.rows] = fill.values
    if tied[0].is_draw:
        domains = {j: replace(d, low=-np.inf, high=np.inf) for j, d in domains.items()}

    _derive_all(identities, values)
    # Floats go last, as they can take up any remainder.
    for j in sorted(domains, key=lambda j: (types.is_floating(domains[j].type), j)):
        rows = np.flatnonzero(np.isnan(values[j]) & np.isfinite(estimates[j]))
        low, high = _feasible_interval(identities, domains, values, j, rows)
        values[j, rows] = (
            domains[j].lattice().held(np.clip(domains[j].held(estimates[j, rows]), low, high))
        )
        _derive_all(identities, values)

    is_tied = np.zeros(values.shape, bool)
    for identity in identities:
        is_whole = np.isfinite(values[identity.features]).all(axis=0)
        # A sum of columns is a definition. A line between two may bend where it was not observed.
        for j in identity.domains if len(identity.features) == 2 else ():
            is_whole &= np.isnan(estimates[j]) | ~_is_beyond(
                values[j], domains[j], features[j].scale
            )
        is_tied[identity.features] |= is_whole
    result = [fill for fill in fills if fill.column not in terms]
    for fill in tied:
        j = terms[fill.column]
        result.append(fill.subset(~(mask := is_tied[j, fill.rows])))
        fill = fill.subset(mask)
        result += _final(fill, values[j, fill.rows], domains[j], features[j].scale)
    return result


def _derive_all(identities: Sequence[Identity], values: np.ndarray) -> None:
    """What one identity gives may complete another."""
    while derive(identities, values):
        pass


def _feasible_interval(
    identities: Sequence[Identity],
    domains: dict[int, Domain],
    values: np.ndarray,
    feature: int,
    rows: np.ndarray,
) -> np.ndarray:
    """The interval in which a gap leaves the row's other gaps in their ranges."""
    domain = domains[feature]
    interval = np.repeat([[domain.low], [domain.high]], len(rows), axis=1)
    for identity in (i for i in identities if feature in i.domains):
        weights = dict(zip(identity.features.tolist(), identity.weights, strict=True))
        weight = weights.pop(feature)
        ends = np.full(interval.shape, identity.constant)
        for j, other in weights.items():
            cells, reach = values[j, rows], [[domains[j].low], [domains[j].high]]
            ends += np.sort(-other * np.where(np.isnan(cells), reach, cells), axis=0)
        interval = np.clip(np.sort(ends / weight, axis=0), *interval)
    return interval


def _is_beyond(values: np.ndarray, domain: Domain, scale: float) -> np.ndarray:
    return np.abs(np.clip(values, domain.low, domain.high) - values) > _ROUNDING * scale


def _final(fill: Fill, values: np.ndarray, domain: Domain, scale: float) -> Iterator[Fill]:
    """The fill with these values, and with the reason where they are not what it would give."""
    assert isinstance(fill.values, np.ndarray)
    projected = domain.held(fill.values)
    is_projected = np.abs(domain.lattice().held(values) - projected) <= _ROUNDING * scale
    is_moved = ~is_projected | _is_beyond(fill.values, domain, scale)
    values = np.where(is_projected, projected, values)
    fill = replace(fill, values=numbers.from_floats(values, domain.type))
    yield fill.subset(~is_moved)
    yield replace(fill.subset(is_moved), reason=REASON, donors=None)

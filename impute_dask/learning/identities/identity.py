"""An identity, and the ways in which a model solves for its terms."""

from collections.abc import Sequence

import numpy as np

from impute_dask.learning.features import Features
from impute_dask.statistics.domain import Domain
from impute_dask.table.stored import stored

_ROUNDS = 20


@stored("identity")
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
    """Move guesses onto the identities, each by as much as its standard error allows."""
    for identity in list(identities) * (1 if len(identities) == 1 else _ROUNDS):
        weights, terms = identity.weights[:, None], identity.features
        # Weighted, each term is of the order of one, whatever its unit.
        shares = (weights * errors[terms]) ** 2
        total = shares.sum(axis=0)
        excess = np.sum(weights * values[terms], axis=0) - identity.constant
        values[terms] -= shares * excess / np.where(total > 0, total, np.inf) / weights


def binds(identities: Sequence[Identity], features: Features) -> bool:
    """Whether some identity ties predictors, and so has a say in a row that shows none."""
    return any(features.predicts[identity.features].all() for identity in identities)

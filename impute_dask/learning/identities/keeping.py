"""Keeps identities true in the values that are written, which are clipped and rounded."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from pyarrow import types

from impute_dask.learning.features import Features
from impute_dask.learning.identities.identity import Identity, derive
from impute_dask.statistics.domain import Domain
from impute_dask.table import numbers
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Fill

REASON = "set by an exact identity"
_ROUNDING = 1e-9
"""In standard deviations."""


def kept(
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
    values, guesses = np.full((2, max(domains) + 1, len(batch)), np.nan)
    for name, j in terms.items():
        if features[j].predicts:
            features[j].encode(batch[name], values[j])
    for fill in tied:
        guesses[terms[fill.column], fill.rows] = fill.values
    if tied[0].is_draw:
        domains = {j: replace(own, low=-np.inf, high=np.inf) for j, own in domains.items()}

    _derive_all(identities, values)
    # Floats go last, as they can take up any remainder.
    for j in sorted(domains, key=lambda j: (types.is_floating(domains[j].type), j)):
        rows = np.flatnonzero(np.isnan(values[j]) & np.isfinite(guesses[j]))
        least, most = _room(identities, domains, values, j, rows)
        values[j, rows] = domains[j].rounded(
            np.clip(domains[j].held(guesses[j, rows]), least, most)
        )
        _derive_all(identities, values)

    is_tied = np.zeros(values.shape, bool)
    for identity in identities:
        is_whole = np.isfinite(values[identity.features]).all(axis=0)
        # A sum of columns is a definition. A line between two may bend where it was not observed.
        for j in identity.domains if len(identity.features) == 2 else ():
            is_whole &= np.isnan(guesses[j]) | ~_is_beyond(values[j], domains[j], features[j].scale)
        is_tied[identity.features] |= is_whole
    found = [fill for fill in fills if fill.column not in terms]
    for fill in tied:
        j = terms[fill.column]
        found.append(fill.subset(~(own := is_tied[j, fill.rows])))
        fill = fill.subset(own)
        found += _final(fill, values[j, fill.rows], domains[j], features[j].scale)
    return found


def _derive_all(identities: Sequence[Identity], values: np.ndarray) -> None:
    """What one identity gives may complete another."""
    while derive(identities, values):
        pass


def _room(
    identities: Sequence[Identity],
    domains: dict[int, Domain],
    values: np.ndarray,
    feature: int,
    rows: np.ndarray,
) -> np.ndarray:
    """The least and the most that a gap can take and leave the row's other gaps in their ranges."""
    own = domains[feature]
    room = np.repeat([[own.low], [own.high]], len(rows), axis=1)
    for identity in (i for i in identities if feature in i.domains):
        weights = dict(zip(identity.features.tolist(), identity.weights, strict=True))
        weight = weights.pop(feature)
        ends = np.full(room.shape, identity.constant)
        for j, other in weights.items():
            cells, reach = values[j, rows], [[domains[j].low], [domains[j].high]]
            ends += np.sort(-other * np.where(np.isnan(cells), reach, cells), axis=0)
        room = np.clip(np.sort(ends / weight, axis=0), *room)
    return room


def _is_beyond(values: np.ndarray, domain: Domain, scale: float) -> np.ndarray:
    return np.abs(np.clip(values, domain.low, domain.high) - values) > _ROUNDING * scale


def _final(fill: Fill, values: np.ndarray, domain: Domain, scale: float) -> Iterator[Fill]:
    """The fill with these values, and with the reason where they are not what it would give."""
    assert isinstance(fill.values, np.ndarray)
    plain = domain.held(fill.values)
    is_plain = np.abs(domain.rounded(values) - plain) <= _ROUNDING * scale
    is_moved = ~is_plain | _is_beyond(fill.values, domain, scale)
    values = np.where(is_plain, plain, values)
    fill = replace(fill, values=numbers.from_floats(values, domain.type))
    yield fill.subset(~is_moved)
    yield replace(fill.subset(is_moved), reason=REASON, donors=None)

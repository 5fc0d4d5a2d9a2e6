"""Draws under constraints come from the truncated distribution, and are not piled on its bounds.

Rejection sampling gives that for any method. The few rows that it does not resolve draw from a
truncated normal with the mean and the variance of their rejected draws.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from impute_dask.models.constraints.domain import NumberLine
from impute_dask.models.constraints.relations import Lookup, Relation
from impute_dask.models.constraints.rows import Proposal, lookup_violations
from impute_dask.models.constraints.solver import bounds
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Fill
from impute_dask.table.hashing import seed_of

_ATTEMPTS = 12
"""A rule of thumb. It resolves nine rows in ten if a sixth of the distribution is allowed."""


def truncated(
    first: Proposal,
    redraw: Callable[[Batch], Proposal],
    inequalities: Sequence[Relation],
    lookups: Sequence[Lookup],
    lines: Mapping[str, NumberLine],
) -> list[Fill]:
    """The step's fills, with new draws in the rows in which they break a constraint."""
    fills, proposal, rows = list[Fill](), first, np.arange(len(first.batch))
    history: list[dict[str, np.ndarray]] = []
    for attempt in range(1, _ATTEMPTS + 1):
        values = {name: _draws(proposal, name, line) for name, line in lines.items()}
        is_rejected = _rejections(proposal, values, inequalities, lookups, lines)
        history = [{n: v[is_rejected] for n, v in draws.items()} for draws in [*history, values]]
        current = [fill for parts in proposal.fills.values() for fill in parts]
        if attempt == _ATTEMPTS:
            current = _normal_draws(proposal, current, is_rejected, history, inequalities, lines)
            is_rejected[:] = False
        accepted = (fill.subset(~is_rejected[fill.rows]) for fill in current)
        fills += [replace(fill, rows=rows[fill.rows]) for fill in accepted]
        if not len(rows := rows[is_rejected]):
            break
        proposal = redraw(_subset(first.batch, rows, seed_of(first.batch.seed, attempt)))
    return fills


def _draws(proposal: Proposal, name: str, line: NumberLine) -> np.ndarray:
    """A column's values, with its draws as they were before any clipping."""
    values = line.numbers(proposal.batch[name])
    for fill in proposal.fills.get(name, ()):
        if isinstance(fill.values, np.ndarray):
            values[fill.rows] = line.domain.widened(1e9, keeps_sign=False).held(fill.values)
        else:
            values[fill.rows] = line.numbers(fill.values)
    return values


def _rejections(
    proposal: Proposal,
    values: Mapping[str, np.ndarray],
    inequalities: Sequence[Relation],
    lookups: Sequence[Lookup],
    lines: Mapping[str, NumberLine],
) -> np.ndarray:
    is_rejected = np.zeros(len(proposal.batch), bool)
    domains = {name: line.domain for name, line in lines.items()}
    for relation in inequalities:
        is_broken = relation.violations(values, domains)
        for fill in (fill for n in relation.columns for fill in proposal.fills.get(n, ())):
            is_rejected[fill.rows] |= is_broken[fill.rows]
    for lookup in lookups:
        is_rejected |= lookup_violations(lookup, proposal)
    return is_rejected


def _subset(batch: Batch, rows: np.ndarray, seed: int) -> Batch:
    """Some rows, with their gaps and their own random numbers."""
    gaps = {name: np.flatnonzero(np.isin(rows, at)) for name, at in batch.gaps.items()}
    hashes = (batch.row_hashes() if batch.row_hashes else batch.ordinals)[rows]
    gaps = {name: at for name, at in gaps.items() if len(at)}
    return Batch(lambda n: batch[n].take(rows), batch.ordinals[rows], gaps, lambda: hashes, seed)


def _normal_draws(
    proposal: Proposal,
    fills: list[Fill],
    is_rejected: np.ndarray,
    history: list[dict[str, np.ndarray]],
    inequalities: Sequence[Relation],
    lines: Mapping[str, NumberLine],
) -> list[Fill]:
    from scipy.stats import truncnorm

    values, position, result = dict(history[-1]), np.cumsum(is_rejected) - 1, []
    for fill in fills:
        name, part = fill.column, fill.subset(is_rejected[fill.rows])
        if name not in lines or not lines[name].is_number or not len(part.rows):
            result.append(fill)
            continue
        at, domain = position[part.rows], lines[name].domain
        lower, upper = np.full(len(at), -np.inf), np.full(len(at), np.inf)
        for relation in (r for r in inequalities if name in r.columns and not r.is_equation):
            low, high = bounds(relation, relation.at(values, at), name, domain)
            lower, upper = np.maximum(lower, low), np.minimum(upper, high)
        is_outside = (lower < upper) & ((values[name][at] < lower) | (values[name][at] > upper))
        part, at = part.subset(is_outside), at[is_outside]
        draws = np.array([attempt[name][at] for attempt in history])
        mean, spread = draws.mean(axis=0), np.fmax(draws.std(axis=0), 0.02 * domain.spread)
        # On a grid, a value at a bound has the share of the half step beyond it too.
        ends = lower[is_outside] - domain.step / 2, upper[is_outside] + domain.step / 2
        share = proposal.batch.uniform(part.rows, name, "truncated")
        drawn = truncnorm.ppf(share, *((end - mean) / spread for end in ends), mean, spread)
        values[name] = values[name].copy()
        values[name][at] = domain.lattice().held(drawn, lower[is_outside], upper[is_outside])
        result.append(fill.subset(~np.isin(fill.rows, part.rows)))
        result.append(replace(part, values=values[name][at], donors=None))
    return result

"""The loop: fit every column's equation on the completed sample, then refill its gaps in turn.

The fits of one sweep do not depend on each other, so each is a task of its own.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from impute_dask.models.chained.chain import Chain, Equation, Uniform, gathered, normal
from impute_dask.models.constraints.identities import Identity, derive, find_identities
from impute_dask.models.features import Features
from impute_dask.models.gaussian.joint import JointModel
from impute_dask.models.learners.base import Learner
from impute_dask.models.learners.regression import LinearRegression, fit_regression, normal_draws
from impute_dask.stats.data import Data
from impute_dask.table.batch import Batch
from impute_dask.table.hashing import seed_of
from impute_dask.threads import thread_map

_PASSES = 3
_SETTLING = 0.9
_CELLS_FOR_TASKS = 20_000
"""On fewer, a regression takes less time than to hand it to a worker."""


class ChainSettings(NamedTuple):
    learner: Learner
    sweeps: int
    rows: int
    """The size of the sample."""
    draw: bool = False
    donors: int | None = 5
    """None draws a number from a normal distribution about its line."""
    trains_on_draws: bool = True
    """Best guesses lie closer to the other columns than real values do, so equations that learn
    from them grow too sure. With this, only the final fills are best guesses."""
    stops_early: bool = False
    """After Stekhoven and Buehlmann's rule: end before the first sweep that moves the fills nearly
    as much as the one before it, among both numbers and categories. What is left is noise."""
    is_chained: bool = True
    """False: every equation sees the other gaps at their mean or mode, and never a fill."""


def fit_chain(data: Data, plan: ChainSettings) -> Chain | None:
    features, sample = Features.sampled(data, plan.rows)
    values = features.matrix(sample)
    if np.isnan(values).all():
        return None
    linear = JointModel.on_sample(features, values, data.seed, sweeps=15, tolerance=0.01)
    identities = _pivoted(find_identities(linear, values, data), values)
    derive(identities, values)
    is_gap, is_random = np.isnan(values), plan.draw or plan.trains_on_draws
    chain = Chain(linear, identities, {}, is_random, plan.is_chained, {})
    uniform = _uniform(sample.ordinals, data.seed, "sample")
    state = chain.start(values, uniform)[0]
    state[~is_gap] = values[~is_gap]

    # Given all its other terms a column has no noise left, and its draws would never move.
    is_pivot = np.zeros(len(features), bool)
    is_pivot[[identity.features[0] for identity in identities]] = is_random

    def fit(sweep: int, j: int) -> Equation:
        rng = np.random.default_rng(seed_of(seed, sweep, features[j].name))
        own, candidates = np.flatnonzero(~is_gap[j]), linear.related[j]
        rows = candidates[~is_pivot[candidates]], state[:, own], ordinals[own]
        donors = plan.donors if is_random else None
        bootstrap_noise = _bootstrap_noise(ordinals[own], seed, sweep) if plan.draw else None
        return Equation.fit(features, j, *rows, plan.learner, donors, bootstrap_noise, rng)

    def equations(sweep: int, wanted: list[int]) -> dict[int, Equation]:
        is_quick = not wanted or (plan.learner is fit_regression and values.size < _CELLS_FOR_TASKS)
        spread: Any = map if is_quick else data.spread
        return dict(zip(wanted, spread(partial(fit, sweep), wanted), strict=True))

    seed, ordinals = data.seed, sample.ordinals
    known = np.flatnonzero(~is_gap.all(axis=1)).tolist()
    # The columns with the fewest gaps go first, as their fills are the safest to build on.
    gappy = sorted((j for j in known if is_gap[j].any()), key=lambda j: is_gap[j].sum())
    needs_sweeps = len(gappy) > 1 and plan.is_chained
    moved = np.full(2, np.inf)
    for sweep in range(plan.sweeps if needs_sweeps or plan.draw else 1):
        after = replace(chain, equations=equations(sweep, gappy), sweeps=sweep + 1)
        filled = state.copy()
        after.sweep(filled, is_gap, partial(uniform, sweep=sweep))
        before, moved = moved, _movement(features, state, filled, is_gap)
        if plan.stops_early and not is_random and (moved >= _SETTLING * before).all():
            break
        chain = after
        _record(chain, filled, is_gap)
        if plan.is_chained:
            state[:] = filled

    # New data may have gaps where the sample had none.
    chain.equations.update(equations(0, [j for j in known if j not in chain.equations]))
    if plan.draw and plan.donors is None and len(sample) < data.rows:
        chain = _refined(chain, data)
    return chain if plan.draw else _guessing(chain)


def _record(chain: Chain, state: np.ndarray, is_gap: np.ndarray) -> None:
    for j in chain.equations:
        feature, fills = chain.linear.features[j], state[j, is_gap[j]]
        standard = feature.standard(fills) if feature.levels is None else fills == 0
        with np.errstate(over="ignore"):
            pair = feature.natural(standard.mean()), standard.var() * np.square(feature.scale)
        chain.moments.setdefault(feature.name, []).append(
            [float(f"{x:.6g}") for x in np.nan_to_num(pair)]
        )


def _refined(chain: Chain, data: Data) -> Chain:
    """Go on with sweeps over all rows, so that the lines are as certain as all rows allow."""
    features, sweeps = chain.linear.features, chain.sweeps
    summaries = data.summaries(features.names)
    gappy = [j for j in chain.equations if summaries[features[j].name].missing]
    lines = [j for j in gappy if features[j].levels is None]
    for passes in range(1, 1 + (_PASSES if len(gappy) > 1 else 1) * bool(lines)):
        count = partial(_grams, chain, lines, data.seed, sweeps + passes)
        grams = data.reduce(count, _added, features.names)
        equations, rng = dict(chain.equations), np.random.default_rng([data.seed, passes])
        for j, gram, pulls in zip(lines, grams[::2], grams[1::2], strict=True):
            levels = features.level_counts[equations[j].inputs]
            line = LinearRegression.solve(gram, levels, normal_draws(pulls, rng))
            equations[j] = replace(equations[j], predictor=line)
        chain = replace(chain, equations=equations, passes=passes)
    return chain


def _grams(chain: Chain, lines: list[int], seed: int, sweep: int, batch: Batch) -> list[np.ndarray]:
    features, whole = chain.linear.features, chain.linear.features.matrix(batch)

    def count(part: slice) -> list[np.ndarray]:
        values, ordinals, grams = whole[:, part].copy(), batch.ordinals[part], []
        uniform, bootstrap_noise = (
            _uniform(ordinals, seed, sweep),
            _bootstrap_noise(ordinals, seed, sweep),
        )
        state = chain.complete(values, np.zeros(values.shape, bool), uniform)[0]
        for j in lines:
            inputs, line = chain.equations[j].inputs, chain.equations[j].predictor
            assert isinstance(line, LinearRegression)
            at = np.flatnonzero(values[j] == values[j])
            outcome = features[j].standard(values[j, at])
            terms = LinearRegression.terms(
                gathered(features, inputs, state, at), line.levels, outcome
            )
            grams += [terms.T @ terms, line.pulls(terms, bootstrap_noise[at])]
        return grams

    return _added(thread_map(count, chain.parts(len(batch)) or [slice(0, 0)]))


def _guessing(chain: Chain) -> Chain:
    equations = {j: replace(e, pool=None, rare=e.rare[:0]) for j, e in chain.equations.items()}
    return replace(chain, equations=equations, is_draw=False)


def _uniform(ordinals: np.ndarray, seed: int, stage: object) -> Uniform:
    rows = replace(Batch.of({}, ordinals), seed=seed)
    return lambda at, *purpose, sweep=-1: rows.uniform(at, stage, sweep, *purpose)


def _bootstrap_noise(ordinals: np.ndarray, seed: int, sweep: int) -> np.ndarray:
    """See `Lesson.luck`. Half of its variance lasts through the chain, and half is the sweep's.

    With none lasting, two columns' equations would err too independently, and intervals would be
    too narrow; with all, errors would pile up. Half and half gives the slope between two
    columns the variance that it has under a joint model.
    """
    uniform, rows = _uniform(ordinals, seed, "luck"), np.arange(len(ordinals))
    lasting, own = (normal(partial(uniform, rows, sweep=s)) for s in (-1, sweep))
    return (lasting + own) / np.sqrt(2)


def _added(parts: list[list[np.ndarray]]) -> list[np.ndarray]:
    return [np.sum(grams, axis=0) for grams in zip(*parts, strict=True)]


def _pivoted(identities: list[Identity], values: np.ndarray) -> list[Identity]:
    """Put first in each identity the term to derive: that with the most gaps, if it is free."""
    gaps, found = np.isnan(values).sum(axis=1), []
    for identity in identities:
        order = np.lexsort((identity.features, -gaps[identity.features]))
        found.append(
            replace(identity, features=identity.features[order], weights=identity.weights[order])
        )
        gaps[found[-1].features[0]] = -1
    return found


def _movement(
    features: Features, before: np.ndarray, after: np.ndarray, is_gap: np.ndarray
) -> np.ndarray:
    """How far a sweep moved the numbers, and how many classes it changed."""
    steps, is_category = np.where(is_gap, after - before, 0), features.is_category
    squares = (steps[~is_category] / features.scales[~is_category, None]) ** 2
    return np.array([squares.sum(), np.count_nonzero(steps[is_category])])

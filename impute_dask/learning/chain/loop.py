"""The loop: fit every column's equation on the completed sample, then refill its gaps in turn.

The fits of one sweep do not depend on each other, so each is a task of its own.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from impute_dask.learning.chain.equation import Answers, Equation, gathered, normal
from impute_dask.learning.chain.lesson import Learner
from impute_dask.learning.chain.regressions import Line, regress, shocks
from impute_dask.learning.features import Features, rows_with
from impute_dask.learning.identities import Identity, derive, find_identities, named, restore
from impute_dask.learning.linear import Linear
from impute_dask.statistics.data import Data
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Fill
from impute_dask.table.hashing import seed_of
from impute_dask.table.stored import stored
from impute_dask.threads import blocks, fan_out

PASSES = 3
_MOST_FILLING_SWEEPS = 5
_CELLS_FOR_TASKS = 20_000
"""On fewer, a regression takes less time than to hand it to a worker."""
_CELLS_AT_ONCE = 1_000_000

Uniform = Callable[..., np.ndarray]
"""As `Batch.uniform`."""


class Plan(NamedTuple):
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
    """Stekhoven and Buehlmann's rule: end before the first sweep that moves the fills more than
    the one before it, among both numbers and categories."""
    is_chained: bool = True
    """False: every equation sees the other gaps at their mean or mode, and never a fill."""


@stored("chain")
class Chain:
    linear: Linear
    """Gives the chain its start, which leaves few sweeps to do."""
    identities: list[Identity]
    equations: dict[int, Equation]
    is_draw: bool
    is_chained: bool
    moments: dict[str, list[list[float]]]
    """By column and sweep, the mean and the variance of the sample's fills."""
    sweeps: int = 0
    passes: int = 0

    @classmethod
    def fit(cls, data: Data, plan: Plan) -> "Chain | None":
        features, sample = Features.sampled(data, plan.rows)
        values = features.matrix(sample)
        if np.isnan(values).all():
            return None
        linear = Linear.on_sample(features, values, data.seed, sweeps=15, tolerance=0.01)
        identities = _pivoted(find_identities(linear, values), values)
        derive(identities, values)
        is_gap, is_random = np.isnan(values), plan.draw or plan.trains_on_draws
        chain = cls(linear, identities, {}, is_random, plan.is_chained, {})
        uniform = _uniform(sample.ordinals, data.seed, "sample")
        state = chain._start(values, uniform)[0]
        state[~is_gap] = values[~is_gap]

        # Given all its other terms a column has no noise left, and its draws would never move.
        is_pivot = np.zeros(len(features), bool)
        is_pivot[[identity.features[0] for identity in identities]] = is_random

        def fit(sweep: int, j: int) -> Equation:
            rng = np.random.default_rng(seed_of(seed, sweep, features[j].name))
            own, candidates = np.flatnonzero(~is_gap[j]), linear.related[j]
            rows = candidates[~is_pivot[candidates]], state[:, own], ordinals[own]
            donors = plan.donors if is_random else None
            luck = _luck(ordinals[own], seed, sweep) if plan.draw else None
            return Equation.fit(features, j, *rows, plan.learner, donors, luck, rng)

        def equations(sweep: int, wanted: list[int]) -> dict[int, Equation]:
            is_quick = not wanted or (plan.learner is regress and values.size < _CELLS_FOR_TASKS)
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
            after._sweep(filled, is_gap, partial(uniform, sweep=sweep))
            before, moved = moved, _movement(features, state, filled, is_gap)
            if plan.stops_early and not is_random and (moved >= before).all():
                break
            chain = after
            chain._record(filled, is_gap)
            if plan.is_chained:
                state[:] = filled

        # New data may have gaps where the sample had none.
        chain.equations.update(equations(0, [j for j in known if j not in chain.equations]))
        if plan.draw and plan.donors is None and len(sample) < data.rows:
            chain = chain._refined(data)
        return chain if plan.draw else chain._guessing()

    def fills(self, batch: Batch) -> list[Fill]:
        features = self.linear.features
        # A row with nothing to go on still needs a draw: its mean would shrink the variance.
        values, gaps = features.evidence(batch, keep_blank=self.is_draw)
        gaps = {j: wanted for j, wanted in gaps.items() if j in self.equations}
        rows = rows_with(gaps, len(batch))[0]
        is_wanted = np.zeros(values.shape, bool)
        for j, wanted in gaps.items():
            is_wanted[j, wanted] = True

        def fill(part: slice) -> list[Fill]:
            own = rows[part]

            def uniform(at: np.ndarray, *purpose: object, sweep: int = -1) -> np.ndarray:
                return batch.uniform(own[at], sweep, *purpose)

            wanted = is_wanted[:, own]
            state, uncertainty, donors = self._complete(values.take(own, axis=1), wanted, uniform)
            fills = []
            for j in gaps:
                at = np.flatnonzero(wanted[j])
                lent = donors[j, at, None] if self.equations[j].pool else None
                made = features[j].fill(own[at], state[j, at], lent, uncertainty[j, at])
                fills.append(replace(made, is_draw=self.is_draw))
            return fills

        return [fill for fills in fan_out(fill, self._blocks(len(rows))) for fill in fills]

    def describe(self) -> dict[str, Any]:
        equations = self.equations.values()
        real = [len(e.pool.values) if e.pool else e.predictor.real_rows() for e in equations]
        return {
            "sweeps": self.sweeps,
            "passes": self.passes,
            "identities": named(self.identities, self.linear.features),
            "chains": {
                name: {"mean": [m for m, _ in trace], "variance": [v for _, v in trace]}
                for name, trace in self.moments.items()
            },
        } | ({"holds_real_rows": max(real)} if any(real) else {})

    def _blocks(self, rows: int) -> list[slice]:
        return blocks(rows, max(_CELLS_AT_ONCE // len(self.linear.mean), 1024))

    def _start(self, values: np.ndarray, uniform: Uniform) -> tuple[np.ndarray, np.ndarray]:
        """The matrix completed by the linear model, and that model's standard errors."""
        linear, features = self.linear, self.linear.features
        state = np.where(features.predicts[:, None], values, np.nan)
        gaps = {j: np.flatnonzero(np.isnan(cells)) for j, cells in enumerate(state)}
        noise = np.zeros((state.shape[1], len(linear.mean))) if self.is_draw else None
        for j, at in gaps.items():
            if noise is not None and features[j].levels is None:
                noise[at, linear.spans[j].start] = normal(partial(uniform, at, features[j].name))
        completed, errors = linear.complete_with_errors(state, np.arange(state.shape[1]), noise)
        uncertainty = np.zeros(state.shape)
        for j, at in gaps.items():
            feature = features[j]
            if feature.levels is None:
                state[j, at] = linear.number(j, completed, at)
                uncertainty[j, at] = errors[at, linear.spans[j].start] * np.float64(feature.scale)
            else:
                state[j, at] = linear.level(j, completed, at)
            if not self.is_chained:
                state[j, at] = feature.center
        return state, uncertainty

    def _sweep(
        self, state: np.ndarray, is_gap: np.ndarray, uniform: Uniform
    ) -> dict[int, tuple[np.ndarray, Answers]]:
        """Refill the gaps in place, one column after another."""
        features, found = self.linear.features, {}
        seen = state if self.is_chained else state.copy()
        for j, equation in self.equations.items():
            if len(at := np.flatnonzero(is_gap[j])):
                random = partial(uniform, at, features[j].name) if self.is_draw else None
                answers = equation.answer(
                    features, gathered(features, equation.inputs, seen, at), random
                )
                state[j, at], found[j] = answers.values, (at, answers)
        restore(self.identities, state, is_gap)
        return found

    def _complete(
        self, values: np.ndarray, is_wanted: np.ndarray, uniform: Uniform
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Run the fitted equations over new rows. Gives the values, uncertainties and donors."""
        derive(self.identities, values)
        is_gap = np.isnan(values) & (self.linear.features.predicts[:, None] | is_wanted)
        state, uncertainty = self._start(values, uniform)
        state = np.where(np.isnan(values), state, values)
        # A row's only gap does not depend on earlier sweeps.
        is_entangled = is_gap & (is_gap.sum(axis=0) > 1)
        for sweep in range(1, min(self.sweeps, _MOST_FILLING_SWEEPS)):
            self._sweep(state, is_entangled, partial(uniform, sweep=sweep))
        donors = np.full(state.shape, -1)
        for j, (at, answers) in self._sweep(state, is_gap, partial(uniform, sweep=0)).items():
            if answers.probabilities is not None:
                uncertainty[j, at] = answers.probabilities
            if answers.donors is not None:
                donors[j, at] = np.where(state[j, at] == answers.values, answers.donors[:, 0], -1)
        return state, uncertainty, donors

    def _record(self, state: np.ndarray, is_gap: np.ndarray) -> None:
        for j in self.equations:
            feature, fills = self.linear.features[j], state[j, is_gap[j]]
            standard = feature.standard(fills) if feature.levels is None else fills == 0
            with np.errstate(over="ignore"):
                pair = feature.natural(standard.mean()), standard.var() * np.square(feature.scale)
            self.moments.setdefault(feature.name, []).append(
                [float(f"{x:.6g}") for x in np.nan_to_num(pair)]
            )

    def _refined(self, data: Data) -> "Chain":
        """Go on with sweeps over all rows, so that the lines are as certain as all rows allow."""
        features, chain = self.linear.features, self
        summaries = data.summaries(features.names)
        gappy = [j for j in self.equations if summaries[features[j].name].missing]
        lines = [j for j in gappy if features[j].levels is None]
        for passes in range(1, 1 + (PASSES if len(gappy) > 1 else 1) * bool(lines)):
            count = partial(chain._grams, lines, data.seed, self.sweeps + passes)
            grams = data.reduce(count, _added, features.names)
            equations, rng = dict(chain.equations), np.random.default_rng([data.seed, passes])
            for j, gram, pulls in zip(lines, grams[::2], grams[1::2], strict=True):
                levels = features.level_counts[equations[j].inputs]
                line = Line.solve(gram, levels, shocks(pulls, rng))
                equations[j] = replace(equations[j], predictor=line)
            chain = replace(chain, equations=equations, passes=passes)
        return chain

    def _grams(self, lines: list[int], seed: int, sweep: int, batch: Batch) -> list[np.ndarray]:
        features, whole = self.linear.features, self.linear.features.matrix(batch)

        def count(part: slice) -> list[np.ndarray]:
            values, ordinals, grams = whole[:, part].copy(), batch.ordinals[part], []
            uniform, luck = _uniform(ordinals, seed, sweep), _luck(ordinals, seed, sweep)
            state = self._complete(values, np.zeros(values.shape, bool), uniform)[0]
            for j in lines:
                inputs, line = self.equations[j].inputs, self.equations[j].predictor
                assert isinstance(line, Line)
                at = np.flatnonzero(values[j] == values[j])
                outcome = features[j].standard(values[j, at])
                terms = Line.terms(gathered(features, inputs, state, at), line.levels, outcome)
                grams += [terms.T @ terms, line.pulls(terms, luck[at])]
            return grams

        return _added(fan_out(count, self._blocks(len(batch)) or [slice(0, 0)]))

    def _guessing(self) -> "Chain":
        equations = {j: replace(e, pool=None, rare=e.rare[:0]) for j, e in self.equations.items()}
        return replace(self, equations=equations, is_draw=False)


def _uniform(ordinals: np.ndarray, seed: int, stage: object) -> Uniform:
    rows = replace(Batch.of({}, ordinals), seed=seed)
    return lambda at, *purpose, sweep=-1: rows.uniform(at, stage, sweep, *purpose)


def _luck(ordinals: np.ndarray, seed: int, sweep: int) -> np.ndarray:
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

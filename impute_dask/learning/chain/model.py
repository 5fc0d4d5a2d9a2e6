"""A fitted chain, and how it fills rows: from the linear model's start, column after column."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from impute_dask.learning.chain.equation import Answers, Equation, gathered, normal
from impute_dask.learning.features import rows_with
from impute_dask.learning.gaussian.linear import Linear
from impute_dask.learning.identities.identity import Identity, binds, derive, named, restore
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Fill
from impute_dask.table.stored import stored
from impute_dask.threads import blocks, fan_out

_MOST_DRAWING_SWEEPS, _MOST_GUESSING_SWEEPS = 5, 3
"""Over new rows. Guesses start near their end, at the linear model's."""
_CELLS_AT_ONCE = 1_000_000

Uniform = Callable[..., np.ndarray]
"""As `Batch.uniform`."""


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

    def fills(self, batch: Batch) -> list[Fill]:
        features = self.linear.features
        # A row with nothing to go on still needs a draw: its mean would shrink the variance.
        # Each column's own mean would also break an identity.
        values, gaps = features.evidence(
            batch, keep_blank=self.is_draw or binds(self.identities, features)
        )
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
            state, uncertainty, donors = self.complete(values.take(own, axis=1), wanted, uniform)
            fills = []
            for j in gaps:
                at = np.flatnonzero(wanted[j])
                lent = donors[j, at, None] if self.equations[j].pool else None
                made = features[j].fill(own[at], state[j, at], lent, uncertainty[j, at])
                fills.append(replace(made, is_draw=self.is_draw))
            return fills

        return [fill for fills in fan_out(fill, self.parts(len(rows))) for fill in fills]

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

    def parts(self, rows: int) -> list[slice]:
        return blocks(rows, max(_CELLS_AT_ONCE // len(self.linear.mean), 1024))

    def start(self, values: np.ndarray, uniform: Uniform) -> tuple[np.ndarray, np.ndarray]:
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
                uncertainty[j, at] = linear.error(j, errors, at)
            else:
                state[j, at] = linear.shares(j, completed, at).argmax(axis=1)
            if not self.is_chained:
                state[j, at] = feature.center
        return state, uncertainty

    def sweep(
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

    def complete(
        self, values: np.ndarray, is_wanted: np.ndarray, uniform: Uniform
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Run the fitted equations over new rows. Gives the values, uncertainties and donors."""
        derive(self.identities, values)
        is_gap = np.isnan(values) & (self.linear.features.predicts[:, None] | is_wanted)
        state, uncertainty = self.start(values, uniform)
        state = np.where(np.isnan(values), state, values)
        # A row's only gap does not depend on earlier sweeps.
        is_entangled = is_gap & (is_gap.sum(axis=0) > 1)
        most = _MOST_DRAWING_SWEEPS if self.is_draw else _MOST_GUESSING_SWEEPS
        for sweep in range(1, min(self.sweeps, most)):
            self.sweep(state, is_entangled, partial(uniform, sweep=sweep))
        donors = np.full(state.shape, -1)
        for j, (at, answers) in self.sweep(state, is_gap, partial(uniform, sweep=0)).items():
            if answers.probabilities is not None:
                uncertainty[j, at] = answers.probabilities
            if answers.donors is not None:
                donors[j, at] = np.where(state[j, at] == answers.values, answers.donors[:, 0], -1)
        return state, uncertainty, donors

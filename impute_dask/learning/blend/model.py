"""The blends of all of a table's columns, and how they fill rows."""

from typing import Any

import numpy as np

from impute_dask.learning.blend.column import ColumnBlend, Rows
from impute_dask.learning.blend.evidence import Evidence
from impute_dask.learning.features import rows_with
from impute_dask.learning.gaussian.linear import Linear
from impute_dask.learning.identities.identity import Identity, binds, derive, named, reconcile
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Fill
from impute_dask.table.stored import stored
from impute_dask.threads import blocks, fan_out

_ROWS_AT_ONCE = 32_768
_GAPS_AT_ONCE = 2048


@stored("blend")
class Blend:
    linear: Linear
    identities: list[Identity]
    knots: np.ndarray
    """Each feature's quantiles, by which neighbours rank its values."""
    predictors: dict[int, np.ndarray]
    columns: dict[int, ColumnBlend]

    def fills(self, batch: Batch) -> list[Fill]:
        features = self.linear.features
        # Each column's own mean would break an identity in a row with nothing to go on.
        values, gaps = features.evidence(batch, keep_blank=binds(self.identities, features))
        gaps = {j: wanted for j, wanted in gaps.items() if j in self.columns}
        rows, position = rows_with(gaps, len(batch))
        places = {j: position[wanted] for j, wanted in gaps.items()}
        found = {j: np.empty((2, len(wanted))) for j, wanted in gaps.items()}
        for part in blocks(len(rows), _ROWS_AT_ONCE):
            inside = {
                j: slice(*at.searchsorted((part.start, part.stop))) for j, at in places.items()
            }
            own = {j: at[inside[j]] - part.start for j, at in places.items()}
            answers, uncertainty = self._answers(values.take(rows[part], axis=1), own)
            for j, at in own.items():
                found[j][:, inside[j]] = answers[j, at], uncertainty[j, at]
        return [features[j].fill(gaps[j], a, uncertainty=u) for j, (a, u) in found.items()]

    def describe(self) -> dict[str, Any]:
        names = self.linear.features.names
        chosen = {names[j]: str(column) for j, column in sorted(self.columns.items())}
        donors = [len(c.similar.outcome) for c in self.columns.values() if c.similar]
        return {
            "chosen": chosen,
            "identities": named(self.identities, self.linear.features),
        } | ({"holds_real_rows": max(donors)} if donors else {})

    def _answers(
        self, values: np.ndarray, gaps: dict[int, np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Matrices like `values`, with the guesses for the gaps and their uncertainties."""
        linear, features = self.linear, self.linear.features
        evidence = Evidence(linear, self.knots, values)
        answers, uncertainty = values.copy(), np.zeros(values.shape)
        derive(self.identities, answers)
        is_open = np.isnan(answers)
        bound = {int(j) for identity in self.identities for j in identity.features}
        # An identity ties gaps together, whether or not the step fills them all.
        gaps = gaps | {j: np.flatnonzero(is_open[j]) for j in bound}

        def predict(job: tuple[int, np.ndarray]) -> None:
            j, at = job
            if j in self.columns:
                guess, spread = self.columns[j].predict(self._rows(j, evidence, at))
            else:
                span = linear.spans[j]
                guess, spread = (
                    evidence.expectations[at, span.start],
                    evidence.errors[at, span.start],
                )
            answers[j, at], uncertainty[j, at] = (
                features[j].natural(guess),
                spread * features[j].scale,
            )

        fan_out(
            predict, [(j, at[p]) for j, at in gaps.items() for p in blocks(len(at), _GAPS_AT_ONCE)]
        )
        reconcile(self.identities, answers, uncertainty)
        return answers, uncertainty

    def _rows(self, j: int, evidence: Evidence, at: np.ndarray) -> Rows:
        """With only what the column's models read: most of a linear fill would go on the rest."""
        column, predictors = self.columns[j], self.predictors[j]
        for_trees = predictors if column.trees else predictors[:0]
        return evidence.rows(j, at, for_trees, predictors if column.similar else predictors[:0])

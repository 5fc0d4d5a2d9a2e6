"""The default method: a stack of models for each column, and context where it gains."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from impute_dask.methods.mice import Mice
from impute_dask.methods.protocol.modelled import (
    Composed,
    Donors,
    Draw,
    GroupModels,
    MaxRows,
    stated_error,
)
from impute_dask.models.context import tiles
from impute_dask.models.context.blend import Blend
from impute_dask.models.context.discovery import Request
from impute_dask.models.context.fit import RowModel, fit_context
from impute_dask.models.context.model import COPIED, PanelModel
from impute_dask.models.estimator import Estimator, SampleSize
from impute_dask.models.gaussian.identities import enforce_identities
from impute_dask.models.stacking.column import Budget
from impute_dask.models.stacking.stack import Stacking
from impute_dask.models.validation import answers_of
from impute_dask.stats.data import Data
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Edits, Fill, ReasonPrefix
from impute_dask.table.literals import Names
from impute_dask.table.stored import stored

logger = logging.getLogger(__name__)

_BUDGET = Budget(donors=12_000, rounds=400, min_gain=0.004)
_FALLBACK_ROUNDS = 40
"""For a column that context settles. The row model then fills only the rows that have none."""
_CONTEXT_BYTES = 450 * 2**20
_MODELLED = f"{ReasonPrefix.CONTEXT}: modelled from related rows"
_COPIED = f"{ReasonPrefix.CONTEXT}: constant in related rows"


@stored("with-context", "rows panel blends held_out gaps_per_row")
class WithContext:
    rows: GroupModels
    panel: PanelModel
    blends: dict[str, Blend]
    held_out: dict[str, dict[str, Any]]
    gaps_per_row: float


class Auto(Composed):
    """For each column, stack the models that do best on held-out cells.

    Stacked regression (Breiman, 1996). The candidates are the mean or mode, a linear model,
    neighbours under a learnt metric, and boosted trees. In a table of entities over time it also
    learns from context: the entity's other rows, and other entities at the same moment. The
    manifest tells what was chosen and the error to expect. A saved model that uses neighbours
    holds real rows. Draws are those of `mice`, and use no context.
    """

    name = "auto"

    models: list[Literal["neighbours", "trees"]] = Field(
        ["neighbours", "trees"],
        description="What to try besides the mean or mode and the linear model.",
    )
    entity: Names | None = Field(
        None,
        description="The columns that name one thing, such as a patient; [] for none. Default: "
        "the recipe's, or else found from the data.",
    )
    time: str | None = Field(None, description="The column that orders an entity's rows. Likewise.")
    past_only: bool = Field(False, description="No later row informs a fill.")
    max_rows: MaxRows = None
    draw: Draw = False
    donors: Donors = 5

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.by and (self.entity or self.time):
            raise ValueError("`by` fits row models apart, without `entity` or `time`. Keep one")
        if self.time in (self.entity or []):
            raise ValueError(f"{self.time!r} cannot be both in `entity` and the `time`. Keep one")
        return self

    def inherited(self, entity: list[str] | None, time: str | None) -> dict[str, Any]:
        return {} if self.by else {"entity": entity, "time": time}

    def may_use_context(self) -> bool:
        return not (self.by or self.draw) and (self.entity != [] or self.time is not None)

    def row_by_row(self) -> Self:
        return self if self.entity or self.time else self.model_copy(update={"entity": []})

    def estimator(self, settled: Collection[str] = ()) -> Estimator:
        if self.draw:
            return Mice(draw=True, donors=self.donors, max_rows=self.max_rows).estimator()
        sample = SampleSize(self.max_rows, 400_000, 3_000, 30_000)
        return Stacking(sample=sample, budget=partial(self._budget, settled))

    def fit(self, data: Data) -> GroupModels | WithContext:
        if self.draw and (self.entity or self.time):
            logger.warning("The draws of auto are made row by row, without `entity` and `time`.")
        if not (self.may_use_context() and data.rows):
            return super().fit(data)
        may_use = [*data.predictors, *(data.identifiers if self.predictors is None else ())]
        request, trees = Request(self.entity, self.time, self.past_only), "trees" in self.models
        if not (found := fit_context(data, request, may_use, self._fit_rows, trees, self.max_rows)):
            return super().fit(data)
        logger.info("auto uses context: %s", found.panel.index)
        features = {feature.name: feature for feature in found.panel.encoder.features.members}
        scores = {n: stated_error(data, features[n], cells) for n, cells in found.held_out.items()}
        gaps = sum(summary.missing for summary in data.summaries(found.blends).values())
        return WithContext(found.rows, found.panel, found.blends, scores, gaps / data.rows)

    def prepare(self, model: GroupModels | WithContext, data: Data) -> Mapping[int, Any]:
        if not isinstance(model, WithContext):
            return {}
        return tiles.estimate(model.panel, data, model.gaps_per_row)

    def apply(self, model: GroupModels | WithContext, batch: Batch, context: Any) -> Edits:
        if not isinstance(model, WithContext):
            return super().apply(model, batch, None)
        found, gaps = context.read(batch), dict(batch.gaps)
        weights = {name: model.blends[name].weight(part) for name, (_, part) in found.items()}
        for name, (rows, _) in found.items():
            gaps[name] = np.setdiff1d(gaps[name], rows[weights[name] == 1], assume_unique=True)
        gaps = {name: rows for name, rows in gaps.items() if len(rows)}
        edits = super().apply(model.rows, replace(batch, gaps=gaps), None) if gaps else Edits()

        features, fills = model.panel.encoder.features, list[Fill]()
        by_row = answers_of([f for f in edits.fills if f.column in found], features, len(batch))
        for name, (rows, estimates) in found.items():
            feature, weight = features[features.names.index(name)], weights[name]
            guesses, spread = model.blends[name].combine(feature, estimates, by_row[name][:, rows])
            is_copy = estimates.kinds == COPIED
            parts = {_COPIED: is_copy, _MODELLED: (weight > 0) & ~is_copy, None: weight == 0}
            for reason, at in parts.items():
                fill = feature.fill(rows[at], guesses[at], uncertainty=spread[at])
                fills += [replace(fill, reason=reason)] if at.any() else []
            done = rows[~np.isnan(weight)]
            edits.fills = [
                fill.subset(~np.isin(fill.rows, done)) if fill.column == name else fill
                for fill in edits.fills
            ]
        edits.fills = self._keeping_identities(model.rows, batch, edits.fills + fills)
        return edits

    def context_columns(self, model: GroupModels | WithContext) -> list[str]:
        return model.panel.index.columns if isinstance(model, WithContext) else []

    def references(self) -> dict[str, list[str]]:
        keys = {"entity": self.entity or [], "time": [self.time] if self.time else []}
        return super().references() | keys

    def diagnostics(self, model: GroupModels | WithContext) -> dict[str, Any]:
        if not isinstance(model, WithContext):
            return super().diagnostics(model)
        facts, panel = super().diagnostics(model.rows), model.panel
        chosen = facts.setdefault("chosen", {})
        for j, column in panel.columns.items():
            name = panel.encoder.features[j].name
            is_copied = j in panel.encoder.constants
            chosen[name] = model.blends[name].describe(
                chosen.get(name, "mean"), is_copied, bool(column)
            )
        return facts | {
            "held_out": facts["held_out"] | model.held_out,
            "context": panel.index.describe(),
        }

    def passes(self, data_rows: int) -> tuple[int, int]:
        fewest, most = super().passes(data_rows)
        return fewest, most + 3 * self.may_use_context()  # its sample, the cuts and the shuffle

    def memory(self, data_rows: int, columns: int) -> int:
        context = min(_CONTEXT_BYTES, 600 * data_rows * columns) * self.may_use_context()
        return max(super().memory(data_rows, columns), context)

    def _budget(self, settled: Collection[str], column: str) -> Budget:
        donors, rounds = (0, _FALLBACK_ROUNDS) if column in settled else _BUDGET[:2]
        return Budget(
            donors * ("neighbours" in self.models),
            rounds * ("trees" in self.models),
            _BUDGET.min_gain,
        )

    def _fit_rows(self, data: Data, settled: Collection[str]) -> RowModel:
        model = self.fit_with(self.estimator(settled), data)
        return RowModel(model, lambda batch: self.apply(model, batch, None).fills, model.held_out)

    def _keeping_identities(self, rows: GroupModels, batch: Batch, fills: list[Fill]) -> list[Fill]:
        """The row model's own fills keep them already, and are final values."""
        if (stack := rows.overall.model) is None or not stack.identities:
            return fills
        tied = {stack.linear.features[j].name for one in stack.identities for j in one.domains}
        estimates = [
            replace(fill, values=fill.floats()) if fill.column in tied else fill for fill in fills
        ]
        return enforce_identities(stack.identities, stack.linear.features, batch, estimates)

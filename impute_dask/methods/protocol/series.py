"""Methods that fill a cell from the rows before and after it."""

import re
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from string import ascii_lowercase
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from pyarrow import types
from pydantic import AfterValidator, BeforeValidator, Field

from impute_dask.errors import InputError
from impute_dask.methods.protocol.method import Grouped
from impute_dask.series import passes
from impute_dask.series.gaps import (
    REASONS,
    Observations,
    SeriesFills,
    SeriesGaps,
    SeriesQuery,
    SkipReason,
    Truncated,
)
from impute_dask.series.order import ColumnOrder, check_file_order
from impute_dask.series.segments import Reach
from impute_dask.stats.data import Data
from impute_dask.table.arrays import working_type
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Edits, Fill, PendingGaps, Unfilled
from impute_dask.table.literals import Names, as_literal
from impute_dask.table.stored import stored

_SECONDS = {"ms": 1e-3, "s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}
_SPAN = re.compile(rf"[1-9]\d*|\d+(\.\d+)? ?({'|'.join(_SECONDS)})")


def _valid_span(span: str) -> str:
    if not _SPAN.fullmatch(span):
        units = ", ".join(_SECONDS)
        raise ValueError(
            f"{span!r} is no number of rows, like 3, and no time, like 90min ({units})"
        )
    return span


Span = Annotated[str, BeforeValidator(as_literal, str | int), AfterValidator(_valid_span)]


def _is_time(span: str | None) -> bool:
    return span is not None and not span.isdigit()


def _span_length(span: str, gaps: SeriesGaps) -> float:
    """In rows, or in the raw time unit of the gaps' series."""
    if span.isdigit():
        return int(span)
    amount = span.rstrip(ascii_lowercase)
    return round(float(amount) * _SECONDS[span[len(amount) :]] / (gaps.segment.time_unit or 1), 6)


@stored("fitted-series", "numeric orders")
class SeriesModel:
    numeric: list[str]
    """The targets that can be averaged."""
    orders: list[ColumnOrder]


class Series(Grouped):
    """Sorts the series and exchanges halos between files, so that a subclass only computes."""

    is_series = True

    by: Names = Field([], description="Each group of these columns' values is its own series.")
    order_by: Names = Field(
        [],
        description="The columns that order a series. Default: rows as stored, and files in the "
        "natural order of their paths (part-2 before part-10).",
    )
    max_gap: Span | None = Field(
        None,
        description="Leave a whole stretch of gaps that is longer: in rows (3), or in time "
        "between the values around it (90s, 15min, 2h, 7d).",
    )

    @abstractmethod
    def reach(self) -> tuple[int, int]:
        """How many observations `answer` looks at, before a gap and after it."""

    @abstractmethod
    def answer(self, gaps: SeriesGaps, is_numeric: bool) -> SeriesFills: ...

    def inherited(self, entity: list[str] | None, time: str | None) -> dict[str, Any]:
        return {"by": entity, "order_by": [time] if time else None}

    def spans(self) -> dict[str, str | None]:
        return {"max_gap": self.max_gap}

    def fit(self, data: Data) -> SeriesModel:
        orders = [order for name in self.order_by if (order := ColumnOrder.fit(data, name))]
        clocks = [types.is_temporal(working_type(data.columns[n].type)) for n in self.order_by]
        is_timed = len(clocks) == 1 and (orders[0].is_time if orders else clocks[0])
        for option, span in self.spans().items():
            if _is_time(span) and not is_timed:
                raise InputError(
                    f"{option}: {span} is a time, so `order_by` must name one column of dates or "
                    "times. Set it, or give a number of rows."
                )
            if _is_time(span) and orders and len(readings := orders[0].readings) > 1:
                raise InputError(
                    f"{option}: {span} is a time, but {orders[0].column!r} may be "
                    f"{' or '.join(readings)}. Write dates as 2024-01-31, or give a number of rows."
                )
        return SeriesModel([name for name in data.targets if data.columns[name].is_numeric], orders)

    def prepare(self, model: SeriesModel | list[str], data: Data) -> Mapping[int, Any]:
        incomplete = [name for name, s in data.summaries(data.targets).items() if s.missing]
        if not incomplete:
            return {}
        if isinstance(model, list):  # format version 1: the numeric columns, and text by alphabet
            model = SeriesModel(model, [])
        elif all(data.columns[name].is_partition for name in self.order_by):
            check_file_order(data, [*self.by, *self.order_by])
        model = replace(model, orders=[order.narrowed(data) for order in model.orders])
        contexts = passes.prepare(self._query(model), data, incomplete)
        return {key: (model, context) for key, context in contexts.items()}

    def apply(self, model: Any, batch: Batch, context: tuple[SeriesModel, passes.Context]) -> Edits:
        query, edits, gaps = self._query(context[0]), Edits(), batch.gaps
        batch = query.keyed(batch)
        if not (placed := query.has_order_key(batch)).all():
            reason = "its `order_by` value is missing"
            edits.unfilled += [Unfilled(c, rows[~placed[rows]], reason) for c, rows in gaps.items()]
            gaps = {c: keyed for c, rows in gaps.items() if len(keyed := rows[placed[rows]])}
        truncated = np.zeros(len(batch), np.int8)
        for column, answers in passes.fills_of(query, batch, gaps, context[1]).items():
            rows, donors = gaps[column], answers.donors if answers.donors.size else None
            fill = Fill(column, rows, answers.values, donors=donors)
            edits.fills.append(fill.subset(answers.skip_reasons == SkipReason.NONE))
            for refusal in map(
                SkipReason, np.unique(answers.skip_reasons[answers.skip_reasons > 0])
            ):
                refused = rows[answers.skip_reasons == refusal]
                edits.unfilled.append(Unfilled(column, refused, REASONS[refusal]))
            short = np.flatnonzero(answers.truncated != 0)
            truncated[rows[short]] |= answers.truncated[short]
        waiting = batch.groups(self.by, np.flatnonzero(truncated & Truncated.AFTER.value != 0))
        edits.pending_gaps = PendingGaps(
            bool((truncated & Truncated.BEFORE.value).any()), np.unique(waiting)
        )
        return edits

    def order_key(self, model: SeriesModel | list[str], array: pa.Array) -> pa.Array:
        """What the one `order_by` column is sorted by, if that is the same for all data."""
        for order in model.orders if isinstance(model, SeriesModel) else []:
            return order.keys(array) if order.is_decided else pa.nulls(len(array))
        return array

    def references(self) -> dict[str, list[str]]:
        return super().references() | {"order_by": self.order_by}

    def passes(self, data_rows: int) -> tuple[int, int]:
        return 1, 3 if self.by or self.order_by else 1

    def full_reach(self) -> Reach:
        """With what `max_gap` looks at."""
        before, after = self.reach()
        return Reach(max(before, 1), max(after, 1), True) if self.max_gap else Reach(before, after)

    def _query(self, model: SeriesModel) -> SeriesQuery:
        answer = partial(self._answer, model.numeric)
        return SeriesQuery(self.by, self.order_by, self.full_reach(), answer, model.orders)

    def _answer(self, numeric: list[str], gaps: SeriesGaps) -> SeriesFills:
        answers = self.answer(gaps, gaps.column in numeric)
        if self.max_gap is None:
            return answers
        is_short = gaps.lengths(_is_time(self.max_gap)) <= _span_length(self.max_gap, gaps)
        return answers.only(is_short, SkipReason.TOO_LONG)


class Carried(Series):
    """Copies one neighbouring observation."""

    limit: Span | None = Field(
        None, description="Carry a value no further than this: in rows (3), or in time (2h)."
    )

    def spans(self) -> dict[str, str | None]:
        return super().spans() | {"limit": self.limit}

    def carry(self, gaps: SeriesGaps, donor: Observations, otherwise: SkipReason) -> SeriesFills:
        answers = SeriesFills.of(donor.values, donor.ordinals).only(donor.exists, otherwise)
        if self.limit is None:
            return answers
        distance = np.abs(donor.elapsed if _is_time(self.limit) else donor.steps)
        return answers.only(distance <= _span_length(self.limit, gaps), SkipReason.TOO_FAR)

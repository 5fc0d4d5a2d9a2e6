"""Answers the gaps of a whole dataset: in its batches if they allow, else through a shuffle."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from impute_dask.statistics.data import Data
from impute_dask.statistics.series import shuffling
from impute_dask.statistics.series.answers import Answers
from impute_dask.statistics.series.edges import Edges, exchange
from impute_dask.statistics.series.question import Question
from impute_dask.statistics.series.segment import Beyond
from impute_dask.table.arrays import run_starts
from impute_dask.table.batch import Batch

MOST_POINTS = 2_000_000
"""The most observations that pass through the driver. More series than that take are shuffled."""
PARCEL_GAPS = 2_000_000

Context = Beyond | list[shuffling.Parcel]


class _Seen(NamedTuple):
    """What the first pass tells of a batch."""

    first: int
    gaps: int
    edges: Edges | None


def prepare(question: Question, data: Data, columns: Sequence[str]) -> Mapping[int, Context]:
    look = partial(_look, question, columns, MOST_POINTS / max(data.rows, 1))
    found = data.map(look, [*columns, *question.by, *question.order_by])
    seen = {key: batch for key, batch in found.items() if batch is not None}
    edges = [batch.edges for batch in seen.values() if batch.edges is not None]
    if len(edges) == len(seen) and (beyond := exchange(edges, question.reach)) is not None:
        return dict(zip(seen, beyond, strict=True))
    # Answers come back in parcels, each for the batches of one range of ordinals.
    gaps = np.array([batch.gaps for batch in seen.values()])
    heads = run_starts((np.cumsum(gaps) - gaps) // PARCEL_GAPS)
    firsts = np.array([batch.first for batch in seen.values()])
    parcels = shuffling.solve(question, data, columns, firsts[heads])
    ranges = np.searchsorted(firsts[heads], firsts, "right") - 1
    return {key: parcels[i] for key, i in zip(seen, ranges, strict=True)}


def answers(
    question: Question, batch: Batch, gaps: Mapping[str, np.ndarray], context: Context
) -> dict[str, Answers]:
    """The gaps must have a place in their series."""
    if not isinstance(context, Beyond):
        return shuffling.unpack(context, batch, gaps)
    segment = question.segment(batch)
    return {name: question.solve(segment, name, rows, context) for name, rows in gaps.items()}


def _look(
    question: Question, columns: Sequence[str], points_a_row: float, batch: Batch
) -> _Seen | None:
    if not len(batch):
        return None
    segment, reach, edges = question.segment(batch), question.reach, None
    runs = np.arange(len(segment.starts))
    points = min(len(runs) * (reach.before + reach.after), len(batch)) * len(columns)
    if len(runs) == 1 or points <= points_a_row * len(batch):
        edges = Edges.of(segment, runs, columns, reach)
    return _Seen(batch.ordinals[0], sum(batch[name].null_count for name in columns), edges)

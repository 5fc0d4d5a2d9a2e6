"""What a series method wants to know, and how one segment answers it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from impute_dask.statistics.ordering import Groups, is_placed
from impute_dask.statistics.series.answers import Answers
from impute_dask.statistics.series.edges import Reach
from impute_dask.statistics.series.gaps import Gaps
from impute_dask.statistics.series.segment import Beyond, Segment
from impute_dask.table.batch import Batch
from impute_dask.threads import blocks

_NEIGHBOURS_AT_ONCE = 2_000_000


@dataclass(frozen=True)
class Question:
    by: Sequence[str]
    order_by: Sequence[str]
    reach: Reach
    answer: Callable[[Gaps], Answers]

    def is_placed(self, batch: Batch) -> np.ndarray:
        return is_placed([batch[name] for name in self.order_by], len(batch))

    def groups(self, batch: Batch) -> Groups:
        return Groups.by([batch[name] for name in self.by], len(batch))

    def segment(self, batch: Batch) -> Segment:
        return Segment.sorting(batch, self.groups(batch), self.order_by)

    def solve(self, segment: Segment, column: str, rows: np.ndarray, beyond: Beyond) -> Answers:
        gaps = Gaps.at(segment, column, segment.positions.take(rows), beyond)
        before, after = self.reach[:2]
        parts = (gaps[part] for part in blocks(len(gaps), _NEIGHBOURS_AT_ONCE // (before + after)))
        return Answers.join(
            [replace(self.answer(part), shorts=part.shorts(before, after)) for part in parts]
        )

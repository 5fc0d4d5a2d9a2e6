import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from impute_dask.methods.protocol.series import Series
from impute_dask.series.gaps import SeriesFills, SeriesGaps, SkipReason
from impute_dask.table import numbers
from impute_dask.table.arrays import decoded
from impute_dask.table.numbers import interpolate


class Interpolate(Series):
    """Draw a straight line between the values around a gap; a category takes the nearer one.

    Distances are real ones if `order_by` is one column of times or numbers, and else count rows.
    It is hard to beat on smooth series (Moritz et al., 2015), but it cuts off peaks and seasons,
    and it looks at the future. Gaps at the ends of a series are left.
    """

    name = "interpolate"
    averages = True

    def reach(self) -> tuple[int, int]:
        return 1, 1

    def answer(self, gaps: SeriesGaps, is_numeric: bool) -> SeriesFills:
        before, after = gaps.previous, gaps.next
        since, until = -before.elapsed.astype(float), after.elapsed.astype(float)
        is_inside = before.exists & after.exists & (since + until > 0)
        share = np.divide(since, since + until, out=np.full(len(gaps), 0.5), where=is_inside)
        if is_numeric:
            values = numbers.from_raw(
                interpolate(before.raw_values, after.raw_values, share), before.values.type
            )
            answers = SeriesFills.of(values, before.ordinals, after.ordinals)
        else:
            is_earlier = share <= 0.5
            values = pc.if_else(pa.array(is_earlier), decoded(before.values), decoded(after.values))
            answers = SeriesFills.of(values, np.where(is_earlier, before.ordinals, after.ordinals))
        answers = answers.only(before.exists, SkipReason.NOTHING_EARLIER)
        return answers.only(after.exists, SkipReason.NOTHING_LATER)

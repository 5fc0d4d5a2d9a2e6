from impute_dask.methods.protocol.series import Carried
from impute_dask.series.gaps import SeriesFills, SeriesGaps, SkipReason


class Nocb(Carried):
    """Carry the next observed value backward, across files too.

    It hides any trend across a gap (Engels and Diehr, 2003), and it leaks the future into the
    past: do not train a forecast on its fills.
    """

    name = "nocb"

    def reach(self) -> tuple[int, int]:
        return 0, 1

    def answer(self, gaps: SeriesGaps, is_numeric: bool) -> SeriesFills:
        return self.carry(gaps, gaps.next, SkipReason.NOTHING_LATER)

from impute_dask.methods.protocol.series import Carried
from impute_dask.series.gaps import SeriesFills, SeriesGaps, SkipReason


class Locf(Carried):
    """Carry the last observed value forward, across files too.

    It suits series that change slowly or in steps. Across a long gap it hides any trend, and it
    biases the analysis of subjects who drop out (Molenberghs and Kenward, 2007).
    """

    name = "locf"

    def reach(self) -> tuple[int, int]:
        return 1, 0

    def answer(self, gaps: SeriesGaps, is_numeric: bool) -> SeriesFills:
        return self.carry(gaps, gaps.previous, SkipReason.NOTHING_EARLIER)

from impute_dask.methods.protocol.statistical import Statistical
from impute_dask.stats import aggregates


class Mode(Statistical):
    """Fill with the exact commonest value; a tie goes to the smallest.

    It makes the largest class larger still, and says little about a continuous column.
    """

    name = "mode"
    statistic = aggregates.Mode()

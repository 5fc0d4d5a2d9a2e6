from impute_dask.methods.protocol.statistical import Statistical
from impute_dask.stats import aggregates


class Mean(Statistical):
    """Fill numbers with their mean, and categories with their mode.

    The cheapest fill. It shrinks variances and weakens correlations, and an outlier moves it.
    """

    name = "mean"
    averages = True
    statistic = aggregates.Mean()

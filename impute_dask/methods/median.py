from impute_dask.methods.protocol.statistical import Statistical
from impute_dask.stats import median


class Median(Statistical):
    """Fill numbers with their exact median, and categories with their mode.

    Outliers do not move it. Like the mean, it shrinks variances and weakens correlations.
    """

    name = "median"
    averages = True
    statistic = median.Median()

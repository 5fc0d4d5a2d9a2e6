from impute_dask.methods.protocol.statistical import Statistical
from impute_dask.stats import aggregates


class Min(Statistical):
    """Fill numbers with their minimum, and categories with their mode.

    For readings that are missing because they were too small to detect. Otherwise it biases
    the column downwards.
    """

    name = "min"
    statistic = aggregates.Minimum()

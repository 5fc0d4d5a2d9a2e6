"""The linear model of a whole table: every column's regression, from one covariance matrix."""

from impute_dask.learning.gaussian.normal import Gaussian

__all__ = ["Gaussian"]

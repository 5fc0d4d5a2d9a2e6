"""The linear model of a whole table: every column's regression, from one covariance matrix."""

from impute_dask.models.gaussian.normal import Gaussian

__all__ = ["Gaussian"]

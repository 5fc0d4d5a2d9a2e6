"""What a method is, and the two families that most methods belong to."""

from impute_dask.methods.protocol.method import Method

__all__ = ["Method"]

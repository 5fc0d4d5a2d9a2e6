"""What a method is, and the base classes that most methods build on."""

from impute_dask.methods.protocol.method import Method

__all__ = ["Method"]

"""OUTPUT/delta, a Delta table that holds the same rows as OUTPUT/data."""

from impute_dask.io.delta.comparison import problems
from impute_dask.io.delta.sync import foreign_change, mirror
from impute_dask.io.delta.target import table_schema

__all__ = ["foreign_change", "mirror", "problems", "table_schema"]

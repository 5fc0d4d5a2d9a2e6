"""Runs tasks on Dask: on this machine's threads, or on a cluster. The only code that imports it."""

from impute_dask.engine.base import Engine, Progress
from impute_dask.engine.options import EngineOptions, open_engine

__all__ = ["Engine", "EngineOptions", "Progress", "open_engine"]

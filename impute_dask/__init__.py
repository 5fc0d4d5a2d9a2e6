"""Fill missing values in Parquet datasets of any size, and record every fill."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from impute_dask.errors import CheckError, ImputeError, InputError, RecipeError
from impute_dask.version import __version__

if TYPE_CHECKING:
    from impute_dask.api import (
        audit,
        evaluate,
        fit,
        forget,
        profile,
        reprocess,
        restore,
        run,
        verify,
    )
    from impute_dask.frames.impute import impute
    from impute_dask.frames.imputer import Imputer
    from impute_dask.incremental.history import history
    from impute_dask.pipeline.result import Result
    from impute_dask.recipe import Recipe
    from impute_dask.stats.pooling import pool, pool_r_squared, pool_test

__all__ = [
    "CheckError",
    "ImputeError",
    "Imputer",
    "InputError",
    "Recipe",
    "RecipeError",
    "Result",
    "__version__",
    "audit",
    "evaluate",
    "fit",
    "forget",
    "history",
    "impute",
    "pool",
    "pool_r_squared",
    "pool_test",
    "profile",
    "reprocess",
    "restore",
    "run",
    "verify",
]

# Imported on first use, so that `impute-dask --help` loads no heavy library.
_MODULES = {
    "history": "incremental.history",
    "impute": "frames.impute",
    "Imputer": "frames.imputer",
    "pool": "stats.pooling",
    "pool_r_squared": "stats.pooling",
    "pool_test": "stats.pooling",
    "Recipe": "recipe",
    "Result": "pipeline.result",
}


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES.get(name, 'api')}"), name)

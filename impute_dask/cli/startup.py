"""Tunes the process that a command has to itself. A library must not do any of this."""

import gc
import os
import sys
from functools import cache


def tune() -> None:
    """Before any heavy library is imported."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # tasks are the parallelism
    gc.set_threshold(100_000, 20, 20)  # footers are many small objects that hold no cycles


@cache
def spare_pandas() -> None:
    """pyarrow imports pandas on its first array, only to ask whether the values are a Series.

    That is a quarter of a small run. Told once that pandas is absent, it asks no more, and still
    imports it for any call that needs it.
    """
    import pyarrow as pa

    sys.meta_path.insert(0, _NoPandas)
    try:
        pa.array([])
    finally:
        sys.meta_path.remove(_NoPandas)


class _NoPandas:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)

"""Tunes the process that a command has to itself. A library must not do any of this."""

import ctypes
import gc
import os
import sys
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune() -> None:
    """Before any heavy library is imported."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # tasks are the parallelism
    gc.set_threshold(100_000, 20, 20)  # footers are many small objects that hold no cycles
    # Each batch needs the memory that the last one freed, and fresh pages cost a fault each.
    os.environ.setdefault("MIMALLOC_PURGE_DELAY", "5000")  # Arrow's allocator, in milliseconds
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 128 * 2**20)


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

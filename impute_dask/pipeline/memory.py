"""Estimates a run's memory. The estimate never changes a result; it only refuses what cannot
fit."""

from collections import Counter
from typing import NamedTuple

from impute_dask.io.dataset import Dataset
from impute_dask.io.rewriter import BUFFER_BYTES
from impute_dask.recipe import Recipe

_PROCESS_BYTES = 250 * 2**20
_COPIES_PER_BATCH = 6
_BYTES_PER_COLUMN = 64 * 2**10
_BYTES_PER_STREAM = 3 * 2**20 // 2
"""These four are empirical."""


class MemoryNeed(NamedTuple):
    shared: int
    """Bytes for a process: its libraries and the model."""
    each: int
    """Bytes for each task that runs in it."""


def memory_need(dataset: Dataset, recipe: Recipe) -> MemoryNeed:
    columns = len(dataset.layout.types)
    streamed = Counter[object]()
    for split in dataset.splits:
        for span in (span for span in split.spans if span.skip is not None):
            streamed[split.file.path, span.groups] += span.size
    # A streamed column holds its dictionary and a whole page, however few rows a batch has.
    largest = max(streamed.values(), default=0)
    pages = min(columns * _BYTES_PER_STREAM, 2 * largest)
    pages += columns * _BYTES_PER_COLUMN + min(BUFFER_BYTES, largest)
    models = sum(step.memory(dataset.rows, columns) for step in recipe.steps)
    return MemoryNeed(_PROCESS_BYTES + models, _COPIES_PER_BATCH * dataset.largest_batch + pages)

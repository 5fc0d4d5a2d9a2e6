"""How much memory a run needs. Nothing here changes a result: it only refuses what cannot fit."""

from collections import Counter
from typing import NamedTuple

from impute_dask.io.dataset import Dataset
from impute_dask.io.rewriter import HELD_BYTES
from impute_dask.recipe import Recipe

_PROCESS = 250 * 2**20
_COPIES_OF_PER_BATCH = 6
_EACH_COLUMN = 64 * 2**10
_EACH_STREAM = 3 * 2**20 // 2


class MemoryNeed(NamedTuple):
    shared: int
    """By a process: its libraries and the model."""
    each: int
    """By each task that runs in it."""


def memory_need(dataset: Dataset, recipe: Recipe) -> MemoryNeed:
    columns = len(dataset.layout.types)
    giants = Counter[object]()
    for split in dataset.splits:
        for span in (span for span in split.spans if span.skip is not None):
            giants[split.file.path, span.groups] += span.size
    # A streamed column holds its dictionary and a whole page, however few rows a batch has.
    pages = min(columns * _EACH_STREAM, 2 * max(giants.values(), default=0))
    pages += columns * _EACH_COLUMN + min(HELD_BYTES, max(giants.values(), default=0))
    models = sum(step.memory(dataset.rows, columns) for step in recipe.steps)
    return MemoryNeed(_PROCESS + models, _COPIES_OF_PER_BATCH * dataset.largest_batch + pages)

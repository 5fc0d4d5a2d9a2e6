"""Scales the package's size limits down, so that a tiny table takes the code paths of a huge one.

The limits are patched in this process, so they reach the local engine's threads and no cluster.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from threading import Lock
from typing import Any
from unittest.mock import patch

from impute_dask.engine import base as engine
from impute_dask.io import dataset, inspection
from impute_dask.io.splits import DatasetLayout, Split
from impute_dask.models import features
from impute_dask.pipeline.fit import shuffle
from impute_dask.pipeline.fit.view import DatasetView
from impute_dask.progress import ProgressCallback
from impute_dask.series import passes as series
from impute_dask.stats import data

# For the contract's table of 600 rows, which has 200 in each region.
_FIRST_PASS_SAMPLE, _TRAINING_SAMPLE = 300, 150
_FULL_SIZE_SAMPLE = 1_000
"""A request for so many rows comes from a constant that was chosen for real datasets."""


@dataclass
class Activity:
    """What the runs inside `small_tasks` did."""

    most_tasks: int = 0
    """In any one stage."""
    has_spilled: bool = False


@contextmanager
def small_samples() -> Iterator[None]:
    """Samples hold only some of the rows, so fits go on to read all. This changes the fills."""
    sample = DatasetView.sample

    def capped(view: DatasetView, rows: int, columns: Any) -> Any:
        return sample(view, _FIRST_PASS_SAMPLE if rows >= _FULL_SIZE_SAMPLE else rows, columns)

    with (
        replaced(data.default_sample_rows, lambda *_: _FIRST_PASS_SAMPLE),
        replaced(features.sample_rows, lambda *_, **__: _TRAINING_SAMPLE),
        patch.object(DatasetView, "sample", capped),
    ):
        yield


@contextmanager
def small_tasks(span: int) -> Iterator[Activity]:
    """Files are split, tasks are many, reductions are deep trees and shuffles spill to storage.

    A split holds about `span` bytes, and a task two splits. This must not change the fills.
    """
    limits = {
        inspection: {"SPAN_BYTES": span},
        dataset: {"SPLIT_BYTES": span, "TASK_BYTES": 2 * span},
        engine: {"FAN_IN": 2, "TASKS_PER_WORKER": 1, "FEW_TASKS": 4},
        shuffle: {"SHARE_BYTES": span},
        series: {"PARTITION_CELLS": span // 8},
    }
    activity, write_spill = Activity(), shuffle.Spill.write

    def progress(_: ProgressCallback, label: str, done: int, total: int) -> None:
        activity.most_tasks = max(activity.most_tasks, done)

    def spill(*arguments: Any) -> Any:
        activity.has_spilled = True
        return write_spill(*arguments)

    with ExitStack() as patches:
        for module, values in limits.items():
            for name, value in values.items():
                patches.enter_context(patch.object(module, name, value))  # raises if it is gone
        patches.enter_context(patch.object(ProgressCallback, "progress", progress))
        patches.enter_context(patch.object(shuffle.Spill, "write", spill))
        yield activity


@contextmanager
def opened_splits() -> Iterator[Counter[tuple[str, int]]]:
    """Counts how often each split is opened, by its file and its position there."""
    opened, lock, open_split = Counter[tuple[str, int]](), Lock(), DatasetLayout.open

    def counted(layout: DatasetLayout, split: Split) -> Any:
        with lock:
            opened[split.file.path, split.number] += 1
        return open_split(layout, split)

    with patch.object(DatasetLayout, "open", counted):
        yield opened


@contextmanager
def replaced(function: Callable[..., Any], substitute: Callable[..., Any]) -> Iterator[None]:
    """Replace a function in every module that has imported it, or does so meanwhile."""

    def rebind(old: object, new: object) -> None:
        for module in list(sys.modules.values()):
            if getattr(module, "__dict__", {}).get(function.__name__) is old:
                setattr(module, function.__name__, new)

    rebind(function, substitute)
    try:
        yield
    finally:
        rebind(substitute, function)

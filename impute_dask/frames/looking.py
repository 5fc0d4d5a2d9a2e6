"""Opens files or a frame alike, for `profile` and `evaluate`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from impute_dask.engine import EngineOptions
from impute_dask.frames.held import hold
from impute_dask.pipeline import in_memory, looking
from impute_dask.pipeline.fitting.view import View
from impute_dask.pipeline.watcher import Watcher
from impute_dask.recipe.reading import Draft
from impute_dask.storage.location import locate


def name_of(source: Any) -> str:
    return locate(source).url if isinstance(source, str | os.PathLike) else "the data frame"


@contextmanager
def look(
    source: Any, draft: Draft, seed: int, options: EngineOptions, watcher: Watcher
) -> Iterator[View]:
    if isinstance(source, str | os.PathLike):
        with looking.look(source, draft, seed, options, watcher) as view:
            yield view
    else:
        held = hold(source, wanted=draft[0].mentioned())
        with held.engine() as engine:
            yield in_memory.surveyed(held.source, draft, seed, engine)

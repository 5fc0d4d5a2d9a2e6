"""Opens an input for commands that only read it."""

from collections.abc import Iterator
from contextlib import contextmanager

from impute_dask.engine import EngineOptions, open_engine
from impute_dask.pipeline.budget import memory_need
from impute_dask.pipeline.fitting.survey import survey
from impute_dask.pipeline.fitting.view import View
from impute_dask.pipeline.job import Place
from impute_dask.pipeline.watcher import Watcher
from impute_dask.recipe.checking import check
from impute_dask.recipe.reading import Draft
from impute_dask.storage.location import locate
from impute_dask.storage.reading.dataset import Dataset, inspect_files
from impute_dask.storage.reading.listing import list_input


@contextmanager
def look(
    source: Place, draft: Draft, seed: int, options: EngineOptions, watcher: Watcher
) -> Iterator[View]:
    """The surveyed input, under the recipe's sentinels and kinds."""
    recipe, mistakes = draft
    found = list_input(locate(source))
    with open_engine(options, watcher.progress) as engine:
        dataset = Dataset.of(found, inspect_files(found, engine.map), aliases=recipe.aliases())
        check(recipe, dataset.layout.types, dataset.layout.keys, mistakes)
        mistakes.raise_any()
        engine.admit(*memory_need(dataset, recipe.model_copy(update={"steps": []})))
        yield survey(dataset, recipe, seed, engine, None)

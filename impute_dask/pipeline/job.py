"""What a front asks the pipeline to do."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from impute_dask import recipe as recipes
from impute_dask.engine import EngineOptions
from impute_dask.errors import InputError
from impute_dask.methods import DEFAULT
from impute_dask.recipe import Recipe
from impute_dask.recipe.reading import Draft
from impute_dask.storage.location import Location, locate

Place = str | os.PathLike[str]


@dataclass(frozen=True)
class Choice:
    """How to fill: by a method, a recipe or a saved model. At most one is given."""

    method: str | None = None
    options: Mapping[str, Any] | Sequence[str] = ()
    """The method's options, or the OPTION=VALUE texts of the command line."""
    recipe: Place | Mapping[str, Any] | Recipe | None = None
    model: Place | None = None
    target: str | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        has_method = self.method is not None or bool(self.options)
        if has_method + (self.recipe is not None) + (self.model is not None) > 1:
            raise InputError("Give only one of --method (with its --set), --recipe and --model.")
        if self.model is not None and (self.target is not None or self.seed is not None):
            raise InputError("A saved model has its own target and seed. Leave these options out.")

    def draft(self) -> Draft:
        if isinstance(self.recipe, str | os.PathLike):
            location = locate(self.recipe)
            recipe, mistakes = recipes.from_yaml(read_settings(location, "recipe"), location.name)
        elif self.recipe is not None:
            recipe, mistakes = recipes.from_document(self.recipe)
        elif isinstance(self.options, Mapping):
            step = {"method": self.method or DEFAULT, **self.options}
            recipe, mistakes = recipes.from_document({"steps": [step]})
        else:
            recipe, mistakes = recipes.from_settings(self.method or DEFAULT, self.options)
        if self.target is not None:
            if recipe.target not in (None, self.target):
                mistakes.add(["target"], f"--target says {self.target!r}. Give it in one place.")
            recipe = recipe.model_copy(update={"target": self.target})
        return recipe, mistakes


@dataclass(frozen=True)
class Job:
    input: Place
    output: Place
    choice: Choice = field(default_factory=Choice)
    engine: EngineOptions = field(default_factory=EngineOptions)
    overwrite: bool = False


def read_settings(location: Location, what: str) -> bytes:
    if location.stamp() is None:
        raise InputError(f"The {what} file {location} does not exist. Check the path.")
    with location.open() as file:
        return bytes(file.read_at(min(file.size(), recipes.MOST_BYTES + 1), 0))

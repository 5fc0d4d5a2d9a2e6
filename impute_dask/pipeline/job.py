"""What a front asks the pipeline to do."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from impute_dask import recipe as recipes
from impute_dask.engine import EngineOptions
from impute_dask.errors import InputError, quoted_list
from impute_dask.io.location import Location, Place, locate
from impute_dask.io.manifest import imputation_folder
from impute_dask.methods import DEFAULT
from impute_dask.recipe import Recipe
from impute_dask.recipe.reading import ParsedRecipe
from impute_dask.table.hashing import seed_of

RecipeLike = Place | Mapping[str, Any] | Recipe

MAX_IMPUTATIONS = 1_000
_DRAWS = "mice"
"""The method of draws, when none is named."""


@dataclass(frozen=True)
class MethodSpec:
    """How to fill: by a method, a recipe or a saved model. At most one is given."""

    method: str | None = None
    options: Mapping[str, Any] | Sequence[str] = ()
    """The method's options, or the OPTION=VALUE texts of the command line."""
    recipe: RecipeLike | None = None
    model: Place | None = None
    target: str | None = None
    seed: int | None = None
    imputations: int | None = None

    def __post_init__(self) -> None:
        has_method = self.method is not None or bool(self.options)
        if has_method + (self.recipe is not None) + (self.model is not None) > 1:
            raise InputError("Give only one of --method (with its --set), --recipe and --model.")
        if self.model is not None and (self.target is not None or self.seed is not None):
            raise InputError("A saved model has its own target and seed. Leave these options out.")
        if self.imputations is not None and not 1 <= self.imputations <= MAX_IMPUTATIONS:
            raise InputError(f"--imputations: give a number from 1 to {MAX_IMPUTATIONS:,}.")

    @property
    def is_open(self) -> bool:
        """Whether nothing was chosen, so that an existing output's recipe may go on."""
        return replace(self, options=tuple(self.options)) == MethodSpec()

    def chains(self) -> list["MethodSpec"]:
        """One choice for each imputation: the recipe with its draws on, under a seed of its own."""
        numbers = range(1, (self.imputations or 1) + 1)
        if self.model is not None:
            folders = [locate(self.model) / imputation_folder(number) for number in numbers]
            if not all(folder.exists() for folder in folders):
                raise InputError(
                    f"{self.model} does not hold a model for each of {len(folders)} imputations. "
                    "Give the OUTPUT of a run with as many."
                )
            return [MethodSpec(model=folder.url) for folder in folders]
        recipe, errors = self.draft()
        errors.raise_any()
        steps = [step.drawing() for step in recipe.steps]
        if len(numbers) > 1 and not any(step.is_random() for step in steps):
            raise InputError(
                f"Nothing in {quoted_list(step.name for step in steps)} is random, so all imputations "
                f"would be the same. Use a method that draws, such as {_DRAWS}."
            )
        drawing = recipe.model_copy(update={"steps": steps})
        return [MethodSpec(recipe=drawing, seed=seed_of(self.seed or 0, n) >> 12) for n in numbers]

    def draft(self) -> ParsedRecipe:
        named = (str(option).partition("=")[0].strip() for option in self.options)
        method = self.method or (_DRAWS if self.imputations or "draw" in named else DEFAULT)
        if isinstance(self.recipe, str | os.PathLike):
            location = locate(self.recipe)
            recipe, errors = recipes.from_yaml(read_settings(location, "recipe"), location.name)
        elif self.recipe is not None:
            recipe, errors = recipes.from_document(self.recipe)
        elif isinstance(self.options, Mapping):
            step = {"method": method, **self.options}
            recipe, errors = recipes.from_document({"steps": [step]})
        else:
            recipe, errors = recipes.from_settings(method, self.options)
        if self.target is not None:
            if recipe.target not in (None, self.target):
                errors.add(["target"], f"--target says {self.target!r}. Give it in one place.")
            recipe = recipe.model_copy(update={"target": self.target})
        return recipe, errors


@dataclass(frozen=True)
class Reprocess:
    """Write these partitions again, changed or not, and leave the others."""

    start: str | None = None
    end: str | None = None
    """The first and the last partition, such as day=2026-03-01. Default: all."""
    refit: bool = False
    """Fit a new model instead of using the output's."""
    fit_from: str | None = None
    """The first partition that the new model learns from. Default: all."""


@dataclass(frozen=True)
class Job:
    input: Place
    output: Place
    choice: MethodSpec = field(default_factory=MethodSpec)
    engine: EngineOptions = field(default_factory=EngineOptions)
    overwrite: bool = False
    incremental: bool = False
    accept: Sequence[str] = ()
    """Partitions to publish although they fail a check."""
    delta: bool | None = None
    """Also keep OUTPUT/delta. Default: if the input is a Delta table, or the output has one."""
    reprocess: Reprocess | None = None

    def __post_init__(self) -> None:
        if self.reprocess and self.incremental:
            raise InputError("A run is incremental or reprocesses partitions, not both.")
        if self.reprocess and self.reprocess.refit and self.choice.model is not None:
            raise InputError("Give --refit or --model, not both.")
        if self.reprocess and self.reprocess.fit_from is not None and not self.reprocess.refit:
            raise InputError("--fit-from says what a new model learns from. Add --refit.")


def read_settings(location: Location, what: str) -> bytes:
    if location.stamp() is None:
        raise InputError(f"The {what} file {location} does not exist. Check the path.")
    with location.open() as file:
        return bytes(file.read_at(min(file.size(), recipes.MAX_BYTES + 1), 0))

"""A job: what the command line, the Python API or a flow asks the pipeline to do."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import TypeAdapter, ValidationError

from impute_dask import recipe as recipes
from impute_dask.engine import EngineOptions
from impute_dask.errors import InputError, quoted_list
from impute_dask.io.location import Location, Place, locate
from impute_dask.io.manifest import imputation_folder
from impute_dask.methods import DEFAULT
from impute_dask.options import check_options, from_options
from impute_dask.recipe import Recipe
from impute_dask.recipe.reading import ParsedRecipe
from impute_dask.table.hashing import seed_of
from impute_dask.table.literals import as_list, as_literal

RecipeLike = Place | Mapping[str, Any] | Recipe

_DRAWING_METHOD = "mice"
"""The default method when random draws are asked for."""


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
        check_options(vars(self))

    @property
    def is_unspecified(self) -> bool:
        """Whether nothing was chosen, so that an existing output's recipe may go on."""
        return replace(self, options=tuple(self.options)) == MethodSpec()

    def chains(self) -> list["MethodSpec"]:
        """One spec for each imputation: the recipe with draws turned on, under its own seed."""
        numbers = range(1, (self.imputations or 1) + 1)
        if self.model is not None:
            folders = [locate(self.model) / imputation_folder(number) for number in numbers]
            if not all(folder.exists() for folder in folders):
                raise InputError(
                    f"{self.model} does not hold a model for each of {len(folders)} imputations. "
                    "Give the OUTPUT of a run with as many."
                )
            return [MethodSpec(model=folder.url) for folder in folders]
        recipe, errors = self.parse_recipe()
        errors.raise_any()
        steps = [step.drawing() for step in recipe.steps]
        if len(numbers) > 1 and not any(step.is_random() for step in steps):
            raise InputError(
                f"Nothing in {quoted_list(step.name for step in steps)} is random, so all "
                "imputations would be the same. Use a method that draws, such as "
                f"{_DRAWING_METHOD}."
            )
        # A constant or a copy states a fact. Any other fill that never varies is a guess.
        fixed = [step.name for step in steps if step.needs_observed and not step.is_random()]
        if len(numbers) > 1 and fixed:
            raise InputError(
                f"{quoted_list(fixed)} would make the same guess in every imputation, so pooled "
                f"intervals would be too narrow. Let {_DRAWING_METHOD} draw those columns too, or "
                "leave them with `fill: false`."
            )
        drawing = recipe.model_copy(update={"steps": steps})
        return [MethodSpec(recipe=drawing, seed=seed_of(self.seed or 0, n) >> 12) for n in numbers]

    def parse_recipe(self) -> ParsedRecipe:
        """Parse the recipe, or make a one-step recipe of the method and its options."""
        if isinstance(self.recipe, str | os.PathLike):
            location = locate(self.recipe)
            recipe, errors = recipes.from_yaml(read_settings(location, "recipe"), location.name)
        elif self.recipe is not None:
            recipe, errors = recipes.from_document(self.recipe)
        else:
            method, options = (self.method, self.options) if self.method else self._default_method()
            if isinstance(options, Mapping):
                recipe, errors = recipes.from_document({"steps": [{"method": method, **options}]})
            else:
                recipe, errors = recipes.from_settings(method, options)
        if self.target is not None:
            if recipe.target not in (None, self.target):
                errors.add(["target"], f"--target says {self.target!r}. Give it in one place.")
            recipe = recipe.model_copy(update={"target": self.target})
        return recipe, errors

    def _default_method(self) -> tuple[str, Mapping[str, Any] | Sequence[str]]:
        """The method when none is named, and its options. A false `draw` asks for nothing."""
        others: Mapping[str, Any] | Sequence[str]
        if isinstance(self.options, Mapping):
            draw = self.options.get("draw")
            others = {name: value for name, value in self.options.items() if name != "draw"}
        else:
            draws = [text for text in self.options if text.partition("=")[0].strip() == "draw"]
            draw = draws[-1].partition("=")[2] if draws else None
            others = [text for text in self.options if text not in draws]
        try:
            wants_draws = draw is not None and TypeAdapter(bool).validate_python(draw)
        except ValidationError:
            wants_draws = True  # so that a method that has the option reports the bad value
        if wants_draws or self.imputations:
            return _DRAWING_METHOD, self.options
        return DEFAULT, others


@dataclass(frozen=True)
class Reprocess:
    """Write these partitions again, changed or not, and leave the others."""

    start: str | None = None
    end: str | None = None
    refit: bool = False
    fit_from: str | None = None

    def __post_init__(self) -> None:
        check_options(vars(self))


@dataclass(frozen=True)
class Job:
    input: Place
    output: Place
    method_spec: MethodSpec = field(default_factory=MethodSpec)
    engine: EngineOptions = field(default_factory=EngineOptions)
    overwrite: bool = False
    incremental: bool = False
    accept: Sequence[str] = ()
    delta: bool | None = None
    """Also keep OUTPUT/delta. Default: if the input is a Delta table, or the output has one."""
    reprocess: Reprocess | None = None

    def __post_init__(self) -> None:
        if self.reprocess and self.incremental:
            raise InputError("A run is incremental or reprocesses partitions, not both.")
        if self.reprocess and self.reprocess.refit and self.method_spec.model is not None:
            raise InputError("Give --refit or --model, not both.")

    @staticmethod
    def from_options(values: Mapping[str, Any], reprocess: bool = False) -> "Job":
        """The job that these values of `OPTIONS` describe. Other names are ignored."""
        for place in (values["input"], values["output"]):
            if not isinstance(place, str | os.PathLike):
                raise InputError(
                    f"Expected a path or a URL, and found a {type(place).__name__}. Name several "
                    "files by a folder or a glob. For a data frame, use `impute` or `Imputer`."
                )
        partitions = {name: as_literal(values.get(name)) for name in ("start", "end", "fit_from")}
        parts = {
            "method_spec": from_options(MethodSpec, values),
            "engine": from_options(EngineOptions, values),
            "accept": as_list(values.get("accept")),
            "reprocess": from_options(Reprocess, {**values, **partitions}) if reprocess else None,
        }
        return from_options(Job, {**values, **parts})


def read_settings(location: Location, what: str) -> bytes:
    """Read a recipe or job file, up to just past the size limit."""
    if location.stamp() is None:
        raise InputError(f"The {what} file {location} does not exist. Check the path.")
    with location.open() as file:
        return bytes(file.read_at(min(file.size(), recipes.MAX_BYTES + 1), 0))

"""A fitted recipe, and its folder on disk."""

import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from impute_dask.errors import InputError
from impute_dask.pipeline.fitted.drift import Reference
from impute_dask.recipe import Recipe
from impute_dask.recipe.checking import indicator_name
from impute_dask.retrying import retried
from impute_dask.statistics.structural import BlankGroups
from impute_dask.statistics.summary import Summary
from impute_dask.storage.checksums import Written, bytes_written, copy_file
from impute_dask.storage.location import Location
from impute_dask.storage.output.manifest import refuse_newer
from impute_dask.storage.output.objects import Packer, read_arrays, unpack, write_arrays
from impute_dask.table.column import Column, Kind
from impute_dask.table.source import Origins
from impute_dask.table.stored import stored

FORMAT = "impute-dask-model"
FORMAT_VERSION = 1
DOCUMENT, ARRAYS = "model.json", "arrays.npz"
_PRIVATE = Kind.IDENTIFIER, Kind.TEXT, Kind.BINARY


@stored("step")
class FittedStep:
    number: int
    """Its position in the recipe, from 0."""
    targets: list[str]
    inputs: list[str]
    indicated: list[str]
    """The targets that get an indicator column."""
    dropped: list[str]
    learnt: Any
    shifts: dict[str, dict[str, Any]] = field(default_factory=dict)


@stored("model")
class Model:
    document: dict[str, Any]
    """The recipe."""
    seed: int
    columns: dict[str, Column]
    unsafe: dict[str, str]
    """For each column that is filled only when a step names it, why."""
    summaries: dict[str, Summary]
    blank_groups: list[BlankGroups]
    origins: Origins
    steps: list[FittedStep]
    references: dict[str, Reference] = field(default_factory=dict)

    @cached_property
    def recipe(self) -> Recipe:
        return Recipe.model_validate(self.document)

    @cached_property
    def blanks_by_column(self) -> dict[str, list[BlankGroups]]:
        found: dict[str, list[BlankGroups]] = {}
        for blank in self.blank_groups:
            found.setdefault(blank.column, []).append(blank)
        return found

    @cached_property
    def filled_columns(self) -> set[str]:
        """The columns that some step tries to fill."""
        steps = (step for step in self.steps if self.recipe.steps[step.number].fills)
        return {name for step in steps for name in step.targets}

    @property
    def dropped_columns(self) -> list[str]:
        return [name for step in self.steps for name in step.dropped]

    @property
    def added_columns(self) -> list[str]:
        return [indicator_name(name) for step in self.steps for name in step.indicated]

    def without_private_values(self) -> "Model":
        """Of identifiers and free text that no step fills or reads, only the counts are kept."""
        used = self.filled_columns | {name for step in self.steps for name in step.inputs}
        summaries = {
            name: Summary(own.rows, own.missing, own.infinite)
            for name, own in self.summaries.items()
            if name not in used and self.columns[name].kind in _PRIVATE
        }
        return replace(self, summaries=self.summaries | summaries)

    def diagnostics(self) -> list[dict[str, Any]]:
        methods = self.recipe.steps
        return [
            {"step": step.number + 1, "method": methods[step.number].name, "columns": step.targets}
            | methods[step.number].diagnostics(step.learnt)
            | ({"shifts": step.shifts} if step.shifts else {})
            for step in self.steps
        ]


@dataclass(frozen=True)
class SavedModel:
    model: Model
    folder: Location
    files: dict[str, Written]

    @property
    def id(self) -> str:
        """model.json holds the checksums of the other files, so its own names the whole model."""
        return self.files[DOCUMENT]["checksum"].partition(":")[2][:16]

    @classmethod
    def save(cls, model: Model, folder: Location) -> "SavedModel":
        """`folder` must be the one in which the model's stashes were kept."""
        packer = Packer()
        packed = packer.pack(model.without_private_values())
        files = {stash.path: stash.written for stash in packer.stashes}
        files[ARRAYS] = retried(lambda: write_arrays(folder / ARRAYS, packer.arrays))
        document = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "recipe": model.document,
            "holds_real_rows": any("holds_real_rows" in step for step in model.diagnostics()),
            "files": files,
            "model": packed,
        }
        content = json.dumps(document).encode()
        retried(lambda: (folder / DOCUMENT).write(content))
        return cls(model, folder, files | {DOCUMENT: bytes_written(content)})

    @classmethod
    def load(cls, folder: Location) -> "SavedModel":
        """From a model's folder, or from the output folder around one."""
        if retried((folder / DOCUMENT).stamp) is None:
            if retried((folder / "model" / DOCUMENT).stamp) is None:
                raise InputError(
                    f"{folder} holds no model. Give the folder that `impute-dask fit` wrote, or "
                    "the model/ folder of an output."
                )
            folder = folder / "model"
        content = retried((folder / DOCUMENT).read)
        try:
            document = json.loads(content)
            refuse_newer(folder / DOCUMENT, document["format_version"], FORMAT_VERSION)
            # Reading the recipe imports its methods, which declare the classes that they store.
            Recipe.model_validate(document["recipe"])
            model = unpack(document["model"], retried(lambda: read_arrays(folder / ARRAYS)), folder)
            files = {
                path: w for path, w in document["files"].items() if ".." not in path.split("/")
            }
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{folder / DOCUMENT} is damaged, or needs a method that is not installed "
                f"({type(error).__name__}: {error}). Copy the folder again, or fit anew."
            ) from error
        return cls(model, folder, files | {DOCUMENT: bytes_written(content)})

    def copy_to(self, folder: Location) -> None:
        for path, expected in self.files.items():
            try:
                written = retried(lambda p=path: copy_file(self.folder / p, folder / p))  # type: ignore[misc]
            except FileNotFoundError:
                written = None
            if written != expected:
                raise InputError(
                    f"The model file {self.folder / path} is missing or damaged. Copy the model's "
                    "whole folder again, or fit anew."
                )

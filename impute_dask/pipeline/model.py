"""The declared bounds on a column's fills, with those that follow from other columns' bounds.

A fitted recipe, and its folder on disk.

A model bound to one dataset: everything that a worker needs to edit any batch of it.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

import pyarrow as pa

from impute_dask.errors import InputError
from impute_dask.io.artifacts import Packer, read_arrays, unpack, write_arrays
from impute_dask.io.files import Written, bytes_written, copy_file
from impute_dask.io.location import Location
from impute_dask.io.manifest import refuse_newer
from impute_dask.methods.protocol import Method
from impute_dask.pipeline.drift import Reference
from impute_dask.recipe import Recipe
from impute_dask.recipe.validation import indicator_name
from impute_dask.retry import retried
from impute_dask.stats.structural import StructuralGaps
from impute_dask.stats.summary import Summary
from impute_dask.table.batch import Column, Kind
from impute_dask.table.literals import parse
from impute_dask.table.source import RowIndex
from impute_dask.table.stored import stored

Bound: TypeAlias = str | pa.Array
"""A column's name, or one fixed value."""


class Bounds:
    """`start: {max: end}` also keeps a filled `end` from lying below `start`, and so on."""

    def __init__(self, recipe: Recipe, types: Mapping[str, pa.DataType]) -> None:
        self._below: dict[str, list[Bound]] = {}
        self._above: dict[str, list[Bound]] = {}
        for name, rule in recipe.columns.items():
            for text, own, mirror in (
                (rule.min, self._below, self._above),
                (rule.max, self._above, self._below),
            ):
                if text is None or name not in types:
                    continue
                own.setdefault(name, []).append(text if text in types else parse(text, types[name]))
                if text in types:
                    mirror.setdefault(text, []).append(name)

    def lower(self, name: str) -> list[Bound]:
        return _reachable(self._below, name)

    def upper(self, name: str) -> list[Bound]:
        return _reachable(self._above, name)

    def is_fixed(self, name: str) -> tuple[bool, bool]:
        """Whether the column's own min and max are declared as values."""
        below, above = (
            any(not isinstance(bound, str) for bound in side.get(name, []))
            for side in (self._below, self._above)
        )
        return below, above


def _reachable(edges: Mapping[str, list[Bound]], start: str) -> list[Bound]:
    names, fixed = [start], list[Bound]()
    for name in names:
        for bound in edges.get(name, []):
            if not isinstance(bound, str):
                fixed.append(bound)
            elif bound not in names:
                names.append(bound)
    return [*names[1:], *fixed]


FORMAT = "impute-dask-model"
FORMAT_VERSION = 1
DOCUMENT, ARRAYS = "model.json", "arrays.npz"
_PRIVATE = Kind.IDENTIFIER, Kind.TEXT, Kind.BINARY


@stored("step", "number targets inputs indicated dropped learnt shifts")
class FittedStep:
    number: int
    """Its position in the recipe, from 0."""
    targets: list[str]
    inputs: list[str]
    indicated: list[str]
    """The targets that get an indicator column."""
    dropped: list[str]
    fitted_model: Any
    shifts: dict[str, dict[str, Any]] = field(default_factory=dict)


@stored("model", "document seed columns unsafe summaries blank_groups origins steps references")
class Model:
    document: dict[str, Any]
    """The recipe."""
    seed: int
    columns: dict[str, Column]
    unsafe: dict[str, str]
    """For each column that is filled only when a step names it, why."""
    summaries: dict[str, Summary]
    structural_gaps: list[StructuralGaps]
    row_index: RowIndex
    steps: list[FittedStep]
    references: dict[str, Reference] = field(default_factory=dict)

    @cached_property
    def recipe(self) -> Recipe:
        return Recipe.model_validate(self.document)

    @cached_property
    def structural_by_column(self) -> dict[str, list[StructuralGaps]]:
        found: dict[str, list[StructuralGaps]] = {}
        for blank in self.structural_gaps:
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
            | methods[step.number].diagnostics(step.fitted_model)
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
        files = {artifact.path: artifact.written for artifact in packer.artifacts}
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


@dataclass(frozen=True)
class BoundModel:
    model: Model
    types: Mapping[str, pa.DataType]
    row_index: RowIndex
    is_surveyed: bool
    """Whether the model's summaries are those of exactly this dataset."""
    contexts: Mapping[int, Mapping[int, Any]] = field(default_factory=dict)
    """By step and then by batch, what `prepare` worked out."""
    new_files: frozenset[str] | None = frozenset()
    """The files that count as new data, which some steps skip. None if all rows do."""

    def applies(self, method: Method, path: str | None = None) -> bool:
        """Whether a step runs on this file, or on any."""
        is_new = self.new_files is None or path in self.new_files
        return not is_new or method.applies_to_new_data()

    @cached_property
    def steps(self) -> list[tuple[FittedStep, Method]]:
        pairs = ((step, self.model.recipe.steps[step.number]) for step in self.model.steps)
        return [pair for pair in pairs if self.applies(pair[1])]

    @cached_property
    def changes_rows(self) -> bool:
        return any(method.changes_rows for _, method in self.steps)

    @cached_property
    def surveyed(self) -> Mapping[str, Any]:
        """The columns of which every cell has been decoded and counted already."""
        return self.model.summaries if self.is_surveyed else {}

    @cached_property
    def bounds(self) -> Bounds:
        return Bounds(self.model.recipe, self.types)

    def is_gapless(self, name: str) -> bool:
        return name in self.surveyed and not self.surveyed[name].missing

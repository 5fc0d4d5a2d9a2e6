"""A fitted recipe, its folder on disk, and its binding to one dataset."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import pyarrow as pa

from impute_dask.errors import InputError
from impute_dask.io.artifacts import Packer, read_arrays, unpack, write_arrays
from impute_dask.io.files import FileDigest, copy_file, digest_of
from impute_dask.io.location import Location
from impute_dask.io.manifest import refuse_newer
from impute_dask.methods.protocol import Method
from impute_dask.models.constraints.discovery import FoundConstraints
from impute_dask.models.constraints.stage import Constraints, Declared
from impute_dask.pipeline.drift import Reference
from impute_dask.recipe import Recipe
from impute_dask.recipe.validation import indicator_name
from impute_dask.retry import retried
from impute_dask.stats.structural import StructuralGaps
from impute_dask.stats.summary import Summary
from impute_dask.table.batch import Column, Kind
from impute_dask.table.literals import parse
from impute_dask.table.numbers import is_quantity
from impute_dask.table.source import RowIndex
from impute_dask.table.stored import stored

FORMAT = "impute-dask-model"
FORMAT_VERSION = 2
"""Version 1 lacks some fields, whose defaults say that nothing was found."""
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


@stored(
    "model",
    "document seed columns unsafe summaries blank_groups origins steps references found "
    "sentinels unmatched",
)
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
    found: FoundConstraints = field(default_factory=FoundConstraints)
    sentinels: dict[str, list[str]] = field(default_factory=dict)
    """Near-certain ones that the recipe does not declare: no gaps, but no fill uses them."""
    unmatched: dict[str, list[str]] = field(default_factory=dict)
    """For each column, a message on each value that the recipe names and no cell has."""

    @cached_property
    def recipe(self) -> Recipe:
        return Recipe.model_validate(self.document)

    @cached_property
    def structural_by_column(self) -> dict[str, list[StructuralGaps]]:
        by_column: dict[str, list[StructuralGaps]] = {}
        for gaps in self.structural_gaps:
            by_column.setdefault(gaps.column, []).append(gaps)
        return by_column

    @cached_property
    def filled_columns(self) -> set[str]:
        """The columns that some step tries to fill."""
        return {name for step in self.steps for name in self.filled_by(step)}

    @cached_property
    def context_columns(self) -> set[str]:
        """The keys by which some step finds the other rows that inform a fill."""
        methods = self.recipe.steps
        return {n for s in self.steps for n in methods[s.number].context_columns(s.fitted_model)}

    def filled_by(self, step: FittedStep) -> list[str]:
        return step.targets if self.recipe.steps[step.number].fills else []

    def affects(self, step: FittedStep, columns: set[str]) -> bool:
        """Whether the step can change what is read from these columns."""
        changes_rows = self.recipe.steps[step.number].changes_rows
        return bool(changes_rows or step.indicated or columns.intersection(step.targets))

    @property
    def dropped_columns(self) -> list[str]:
        return [name for step in self.steps for name in step.dropped]

    @property
    def added_columns(self) -> list[str]:
        return [indicator_name(name) for step in self.steps for name in step.indicated]

    def gaps_in(self, name: str, summary: Summary) -> int:
        """By a view's summary of the column, which counts undeclared sentinels as missing too."""
        ignored = self.summaries[name].ignored if name in self.sentinels else 0
        return max(summary.missing - ignored, 0)

    def without_private_values(self) -> "Model":
        """Of identifiers and free text that no step fills or reads, only the counts are kept. Rare
        values are kept only of the numbers that fills are fitted to."""
        keys = {name for name in self.context_columns if not self.recipe.rule(name).predictor}
        read = self.filled_columns | ({name for step in self.steps for name in step.inputs} - keys)
        constrained = self.filled_columns | {n for r in self.found.relations for n in r.columns}
        constrained.update(self.recipe.rule_columns())
        constrained.update(b for r in self.recipe.columns.values() for b in (r.min, r.max) if b)
        summaries, read = dict(self.summaries), read | constrained
        for name, summary in self.summaries.items():
            column, levels = self.columns[name], summary.levels
            if name not in read and column.kind in _PRIVATE:
                summaries[name] = Summary(summary.rows, summary.missing, summary.infinite)
            elif levels and not (name in constrained and is_quantity(levels.values.type)):
                summaries[name] = replace(
                    summary, levels=None if column.is_numeric else levels.common()
                )
        return replace(self, summaries=summaries)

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
    files: dict[str, FileDigest]

    @property
    def id(self) -> str:
        """model.json holds the checksums of the other files, so its own names the whole model."""
        return self.files[DOCUMENT]["checksum"].partition(":")[2][:16]

    @classmethod
    def save(cls, model: Model, folder: Location) -> "SavedModel":
        """`folder` must be the one in which the model's artifacts were stored."""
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
        return cls(model, folder, files | {DOCUMENT: digest_of(content)})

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
        return cls(model, folder, files | {DOCUMENT: digest_of(content)})

    def copy_to(self, folder: Location) -> None:
        for path, expected in self.files.items():
            try:
                written = retried(partial(copy_file, self.folder / path, folder / path))
            except FileNotFoundError:
                written = None
            if written != expected:
                raise InputError(
                    f"The model file {self.folder / path} is missing or damaged. Copy the model's "
                    "whole folder again, or fit anew."
                )


@dataclass(frozen=True)
class BoundModel:
    """Everything that a worker needs to edit any batch of one dataset."""

    model: Model
    types: Mapping[str, pa.DataType]
    row_index: RowIndex
    is_surveyed: bool
    """Whether the model's summaries are those of exactly this dataset."""
    contexts: Mapping[int, Mapping[int, Any]] = field(default_factory=dict)
    """By step and then by batch, what `prepare` computed."""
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

    @property
    def series_steps(self) -> list[tuple[FittedStep, Method]]:
        return [(step, method) for step, method in self.steps if method.is_series]

    def donor_index(self, method: Method) -> RowIndex:
        """A series takes its donors from this dataset, and any other method from the fitted one."""
        return self.row_index if method.is_series else self.model.row_index

    @cached_property
    def changes_rows(self) -> bool:
        return any(method.changes_rows for _, method in self.steps)

    @cached_property
    def surveyed(self) -> Mapping[str, Any]:
        """The columns of which every cell has been decoded and counted already."""
        return self.model.summaries if self.is_surveyed else {}

    @cached_property
    def sentinels(self) -> dict[str, list[str]]:
        """The model's undeclared sentinels, as far as this dataset's types can hold them."""
        held: dict[str, list[str]] = {}
        for name in self.model.sentinels.keys() & self.types.keys():
            for text in self.model.sentinels[name]:
                with suppress(ValueError):
                    parse(text, self.types[name])
                    held.setdefault(name, []).append(text)
        return held

    @cached_property
    def constraints(self) -> Constraints:
        model, rules = self.model, self.model.recipe.columns
        declared = Declared(
            {name: (rule.min, rule.max) for name, rule in rules.items()},
            model.recipe.rules,
            model.recipe.equations(),
        )
        return Constraints(self.types, model.columns, model.summaries, declared, model.found)

    def up_to(self, steps: int) -> "BoundModel":
        """With only its first steps."""
        if steps == len(self.model.steps):
            return self
        return replace(self, model=replace(self.model, steps=self.model.steps[:steps]))

    def is_gapless(self, name: str) -> bool:
        return name in self.surveyed and not self.surveyed[name].missing

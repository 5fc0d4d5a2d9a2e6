"""A model bound to one dataset: everything that a worker needs to edit any batch of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pyarrow as pa

from impute_dask.methods.protocol import Method
from impute_dask.pipeline.fitted.bounds import Bounds
from impute_dask.pipeline.fitted.model import FittedStep, Model
from impute_dask.table.source import Origins


@dataclass(frozen=True)
class Program:
    model: Model
    types: Mapping[str, pa.DataType]
    origins: Origins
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

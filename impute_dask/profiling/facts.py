"""What a profile measures."""

from dataclasses import dataclass
from typing import TypedDict

from impute_dask.profiling.little import Little
from impute_dask.profiling.relations import Predictor
from impute_dask.profiling.systematic import Stretch
from impute_dask.profiling.whereabouts import Partition, Pattern
from impute_dask.stats.sentinels import Sentinel


class ColumnProfile(TypedDict):
    type: str
    kind: str
    why: str
    missing: int
    missing_share: float
    """Of the rows in which, by the recipe, the column exists."""
    sentinels: list[Sentinel]
    predictors: list[Predictor]
    never_observed: Stretch | None
    explained: float | None
    """The share of a number's variance that other numbers explain."""
    left_alone: str | None
    """Why a run fills the column only if a step names it."""


class Class(TypedDict):
    value: str
    rows: int
    share: float


class Target(TypedDict):
    column: str
    missing: int
    classes: list[Class]
    """Commonest first. Empty if the values are too many to be classes."""


@dataclass(frozen=True)
class Facts:
    input: str
    rows: int
    files: int
    complete_rows: int
    sample_rows: int
    columns: dict[str, ColumnProfile]
    patterns: list[Pattern]
    partitions: list[Partition]
    missing_together: list[list[str]]
    mistyped: dict[str, list[str]]
    little: Little | None
    target: Target | None

    @property
    def missing(self) -> int:
        return sum(column["missing"] for column in self.columns.values())

    @property
    def holed(self) -> dict[str, ColumnProfile]:
        """The columns with gaps, most first."""
        ranked = sorted(self.columns.items(), key=lambda item: -item[1]["missing"])
        return {name: column for name, column in ranked if column["missing"]}

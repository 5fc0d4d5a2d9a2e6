"""What a profile measures. The field names are the keys of `profile --json`."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypedDict

from impute_dask.io.manifest import Finding
from impute_dask.stats.sentinels import Sentinel


class MissingRate(TypedDict):
    where: str
    share: float


class GapPredictor(TypedDict):
    column: str
    strength: float
    """The share of the uncertainty about a gap that this column removes (Theil's U)."""
    highest: MissingRate
    lowest: MissingRate


class SystematicGaps(TypedDict):
    """A group or a range of rows in which a column is never observed."""

    where: str
    rows: int
    does_not_exist: bool
    """Whether a flag or a zero marks these rows, so that they probably have no such value."""
    elsewhere: dict[str, Any] | None
    """A recipe's `where` for all other rows, if the column is best confined to them."""


class ColumnProfile(TypedDict):
    type: str
    kind: str
    why: str
    missing: int
    missing_share: float
    """Of the rows in which, by the recipe, the column exists."""
    sentinels: list[Sentinel]
    predictors: list[GapPredictor]
    never_observed: SystematicGaps | None
    explained: float | None
    """R²: the share of a numeric column's variance that the other numeric columns explain."""
    left_alone: str | None
    """Why a run fills the column only if a step names it."""
    advice: str | None
    """The one piece of advice on the column, which a run gives too."""


class GapPattern(TypedDict):
    missing: list[str]
    rows: int


class PartitionGaps(TypedDict):
    name: str
    rows: int
    missing: int
    columns: dict[str, int]
    """Its nonzero gap counts, for the table's `MAX_TRACKED` columns with most gaps."""


class LittleTest(TypedDict):
    statistic: float
    degrees: float
    p: float
    effect: float
    """Cohen's w, less its expectation under the null: 0.1 is small, 0.3 medium and 0.5 large."""
    rows: int
    columns: list[str]
    rejects: bool


class ClassSize(TypedDict):
    value: str
    rows: int
    share: float


class TargetProfile(TypedDict):
    column: str
    missing: int
    classes: list[ClassSize]
    """Largest first. Empty if the values are too many to be classes."""


@dataclass(frozen=True)
class Measurements:
    input: str
    rows: int
    files: int
    complete_rows: int
    sample_rows: int
    columns: dict[str, ColumnProfile]
    patterns: list[GapPattern]
    partitions: list[PartitionGaps]
    missing_together: list[list[str]]
    mistyped: dict[str, list[str]]
    shared_findings: list[Finding]
    """Those that a run reports too."""
    relations: list[str]
    little: LittleTest | None
    target: TargetProfile | None

    @property
    def missing(self) -> int:
        return sum(column["missing"] for column in self.columns.values())

    @cached_property
    def incomplete(self) -> dict[str, ColumnProfile]:
        """The columns with gaps, most first."""
        ranked = sorted(self.columns.items(), key=lambda item: -item[1]["missing"])
        return {name: column for name, column in ranked if column["missing"]}


def systematic_rows(column: ColumnProfile) -> int:
    return column["never_observed"]["rows"] if column["never_observed"] else 0

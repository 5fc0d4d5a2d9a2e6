"""What a plan is made from, besides the listing and the manifest."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from impute_dask.recipe import Recipe
from impute_dask.storage.output.manifest import Finding, Release, RowSample

Command = Literal["run", "incremental", "reprocess", "forget"]

OTHER_INPUT, DELTA_CHANGE = "input", "delta"
"""What can be accepted besides partitions."""


@dataclass(frozen=True)
class Erasure:
    """The files that hold rows which are to be forgotten."""

    whole: frozenset[str] = frozenset()
    partly: frozenset[str] = frozenset()
    held: frozenset[str] = frozenset()
    """Copies of held files."""
    earlier: bool = False
    """Whether such rows may also be among those that earlier runs removed."""
    by_values: bool = False
    refill: frozenset[str] = frozenset()
    """Other files, whose fills may have come from those rows."""


@dataclass(frozen=True)
class Request:
    command: Command
    recipe: Recipe
    fits: bool = False
    """Whether a new model is asked for."""
    has_model: bool = False
    """Whether a saved model was named, which no refit may replace."""
    overwrite: bool = False
    accept: frozenset[str] = frozenset()
    start: str | None = None
    end: str | None = None
    fit_from: str | None = None
    erasure: Erasure = Erasure()


@dataclass(frozen=True)
class Fault:
    """What a check found in one partition's new files."""

    finding: Finding
    release: Release = "accept"
    is_lasting: bool = True
    """False if it can go away while the files stay as they are, as a repeated key can."""
    is_table_wide: bool = False
    """All of the table has changed, and none of the published files fits the new ones."""
    unreadable: tuple[str, ...] = ()
    """The files whose rows cannot be read."""
    sentinels: tuple[str, ...] = ()
    sample: RowSample | None = None
    since: str | None = None
    """The sample and the run of an earlier hold, whose rows have moved here."""

    @property
    def partition(self) -> str:
        return self.finding["partition"] or ""

    @property
    def is_failure(self) -> bool:
        return self.finding["status"] == "failed"

    @property
    def identity(self) -> tuple[object, ...]:
        return *self.finding.values(), self.sample and tuple(self.sample["columns"])

    @property
    def tag(self) -> str:
        """How a file's entry names the check once it is accepted."""
        return f"{self.finding['check']}:{self.finding['column']}"


class Overlap(NamedTuple):
    """Some rows are in exactly these published files and these new ones."""

    old: frozenset[str]
    new: frozenset[str]


@dataclass(frozen=True)
class Evidence:
    """What only reading files can tell. A run plans again whenever it has learnt more."""

    lost: frozenset[str] = frozenset()
    """The output's files that are missing or cut short."""
    faults: tuple[Fault, ...] = ()
    rows: Mapping[str, int] = field(default_factory=dict)
    """Of the new files."""
    overlaps: Mapping[Overlap, int] = field(default_factory=dict)
    """How many rows the changing files have in common."""
    superseded: frozenset[str] = frozenset()
    """The copies of held files that have been delivered again."""
    moved: frozenset[str] = frozenset()
    """The files that seem to have expired, and whose rows are all in new ones."""


def finding(
    check: str, level: str, partition: str | None, column: str | None, message: str
) -> Finding:
    status = "failed" if level == "fail" else "warning"
    return {
        "check": check,
        "status": status,
        "partition": partition,
        "column": column,
        "message": message,
    }

"""The runs of an output, for the terminal."""

from collections.abc import Sequence

from rich.console import RenderableType

from impute_dask.cli.terminal import table
from impute_dask.io.manifest import RunRecord

_MAX_NAMED = 3


def as_table(records: Sequence[RunRecord]) -> RenderableType:
    rows = [
        [
            record["run"],
            record["command"],
            record["rows"],
            record["missing"],
            record["filled"],
            record["rows_removed"],
            record["model"][:8] + " (new)" * record["fitted"],
            _partitions(record),
        ]
        for record in records
    ]
    figures = ["rows", "missing", "filled", "rows removed"]
    return table(["run", "command", *figures, "model", "partitions"], rows, figures)


def _partitions(record: RunRecord) -> str:
    done = {
        "wrote": record["written"],
        "held": record["held"],
        "accepted": record["accepted"],
        "removed from": record["removed"],
    }
    return "\n".join(f"{verb} {_some(names)}" for verb, names in done.items() if names)


def _some(names: list[str]) -> str:
    if len(names) <= _MAX_NAMED:
        return ", ".join(names)
    return f"{names[0]}, ..., {names[-1]} ({len(names):,})"

"""The options of a run: each one's name, type, default, help text and checks.

The command line, the Prefect flows and the job file are generated from `OPTIONS`, and
`Job.from_options` turns their values into a job. This module imports no heavy library, because
`--help` reads it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from impute_dask.errors import InputError

T = TypeVar("T")

STALL_TIMEOUT = 300


@dataclass(frozen=True)
class OptionSpec:
    type: type
    """`list` stands for text that may be given several times."""
    help: str
    metavar: str | None = None
    default: Any = None
    minimum: int | None = None
    maximum: int | None = None


METHOD_OPTIONS = {
    "method": OptionSpec(
        str, "Such as mice or knn:k=10; see `impute-dask methods`. Default: auto.", "NAME"
    ),
    "options": OptionSpec(list, "An option of the method, such as k=10.", "OPTION=VALUE"),
    "recipe": OptionSpec(str, "A YAML recipe of steps.", "FILE"),
    "model": OptionSpec(str, "A saved model, or the id of one that the output keeps.", "FOLDER"),
    "target": OptionSpec(str, "The label: never filled, and no predictor.", "COLUMN"),
    "seed": OptionSpec(int, "Seeds every sample and draw. Default: 0.", "N"),
    "imputations": OptionSpec(
        int, "Draw this many tables, in imputation-1 and so on.", "M", minimum=1, maximum=1_000
    ),
}
ENGINE_OPTIONS = {
    "workers": OptionSpec(
        int, "Local workers. Default: one for each core.", "N", minimum=1, maximum=1_024
    ),
    "memory_limit": OptionSpec(str, "For each worker, such as 2GB.", "SIZE"),
    "scheduler": OptionSpec(str, "An existing Dask cluster. Default: this machine.", "ADDRESS"),
    "stall_timeout": OptionSpec(
        float,
        "Give up on a cluster that is idle for so many seconds.",
        "LEASE_SECONDS",
        STALL_TIMEOUT,
        1,
    ),
}
REPROCESS_OPTIONS = {
    "start": OptionSpec(str, "The first partition, such as day=2026-03-01.", "PARTITION"),
    "end": OptionSpec(str, "The last partition.", "PARTITION"),
    "refit": OptionSpec(bool, "Fit a new model first.", default=False),
    "fit_from": OptionSpec(str, "Refit on this partition and later ones only.", "PARTITION"),
}
OPTIONS = {
    "input": OptionSpec(str, "A Parquet file, folder, glob or URL, or a Delta table."),
    "output": OptionSpec(str, "A new folder, or an earlier output."),
    "incremental": OptionSpec(
        bool, "Keep the model, and fill only what is new or changed.", default=False
    ),
    "accept": OptionSpec(list, "A partition to publish although it fails a check.", "PARTITION"),
    "delta": OptionSpec(bool, "Also keep a Delta table. Default: if the input is one."),
    "overwrite": OptionSpec(bool, "Replace the result of another recipe.", default=False),
    **METHOD_OPTIONS,
    **ENGINE_OPTIONS,
    **REPROCESS_OPTIONS,
}
_FLAGS = {"options": "--set", "start": "--from", "end": "--to"}


def flag_of(name: str) -> str:
    """An option's name on the command line."""
    return _FLAGS.get(name, f"--{name.replace('_', '-')}")


def option_of(flag: str) -> str:
    """The inverse of `flag_of`."""
    return next((name for name in _FLAGS if _FLAGS[name] == flag), flag[2:].replace("-", "_"))


def from_options(cls: type[T], values: Mapping[str, Any]) -> T:
    """Build a dataclass from the values that are named like its fields and are not None."""
    names = [field.name for field in fields(cls)]  # type: ignore[arg-type]
    return cls(**{name: values[name] for name in names if values.get(name) is not None})


def check_options(values: Mapping[str, Any]) -> None:
    """Refuse a number that is out of range, and options that contradict each other."""
    given = {name: value for name, value in values.items() if name in OPTIONS and value is not None}
    for name, value in given.items():
        low, high = OPTIONS[name].minimum, OPTIONS[name].maximum
        if low is not None and not low <= value <= (high or value):
            allowed = f"from {low} to {high:,}" if high else f"of at least {low}"
            raise InputError(f"{flag_of(name)} {value}: give a number {allowed}.")
    has_method = "method" in given or bool(given.get("options"))
    if has_method + ("recipe" in given) + ("model" in given) > 1:
        raise InputError("Give only one of --method (with its --set), --recipe and --model.")
    if "model" in given and ("target" in given or "seed" in given):
        raise InputError("A saved model has its own target and seed. Leave these options out.")
    if given.get("scheduler") and "workers" in given:
        raise InputError("--workers is for local runs; a cluster has its own. Leave it out.")
    if "fit_from" in given and not given.get("refit"):
        raise InputError("--fit-from says what a new model learns from. Add --refit.")

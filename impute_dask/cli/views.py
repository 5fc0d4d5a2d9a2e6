"""Terminal views of a profile, an evaluation, the history, the audit log and the methods."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from pyarrow import types
from rich.console import Group, RenderableType

from impute_dask.cli.terminal import line, table, text, without_gaps
from impute_dask.drawing.text import counted, number, percent
from impute_dask.errors import quoted_list
from impute_dask.io.manifest import SHORT_MODEL_ID
from impute_dask.table.arrays import contiguous
from impute_dask.table.literals import as_text

if TYPE_CHECKING:
    from impute_dask.auditing.verify import Verification
    from impute_dask.evaluation.evaluate import Evaluation
    from impute_dask.io.manifest import RunRecord
    from impute_dask.methods.protocol.reference import MethodHelp
    from impute_dask.profiling.profile import Profile

_MAX_COLUMNS = 100
_MAX_EVALUATED = 60
_MAX_LINES = 5
_MAX_NAMED = 3
_MAX_PROBLEMS = 30
_MAX_DONORS = 10
_VALUE_COLUMNS = ["value_float", "value_int", "value_text", "cells"]
_AUDIT_COLUMNS = [
    "row", "key", "column", "action", "value", "uncertainty", "was", "method", "reason", "donors",
]  # fmt: skip
_LEGEND = (
    "Relative error: 1 is no better than the mean or mode. Variance kept: 1 is the spread of the "
    "true values. Distance: 0 is their distribution."
)


def of_profile(profile: "Profile") -> RenderableType:
    return Group(*_profile_columns(profile), *_profile_tables(profile), *_profile_findings(profile))


def of_evaluation(result: "Evaluation") -> RenderableType:
    from impute_dask.evaluation.evaluate import by_column, grid

    shown = result.ranked_on[:_MAX_EVALUATED]
    parts: list[RenderableType] = [table(*by_column(result, shown)), ""]
    if others := len(result.columns) - len(shown):
        parts.append(f"--json has {counted(others, 'other column')}.")
    over = (
        "all columns" if len(result.ranked_on) == len(result.columns) else "the columns with gaps"
    )
    parts += [text(f"Over {over}, in {counted(result.rows, 'row')}", "bold")]
    parts += [table(*grid(result.ranking)), "", _LEGEND]
    if downstream := result.downstream:
        title = "Predicting {target!r} with {model}, cross-validated, on the {gaps} gaps"
        parts += [
            "",
            text(title.format_map(downstream), "bold"),
            table(*grid(downstream["scores"])),
        ]
    return Group(*parts)


def of_history(records: "Sequence[RunRecord]") -> RenderableType:
    keys = ["run", "command", "rows", "missing", "filled", "rows_removed"]
    rows = [
        [
            *itemgetter(*keys)(run),
            run["model"][:SHORT_MODEL_ID] + " (new)" * run["fitted"],
            _partitions(run),
        ]
        for run in records
    ]
    headings = [key.replace("_", " ") for key in keys]
    return table([*headings, "model", "partitions"], rows, numbers=headings[2:])


def of_audit(records: pa.Table, limit: int) -> RenderableType:
    """One table for each file, since paths are long."""
    parts: list[RenderableType] = []
    for file, documents in groupby(audit_documents(records[:limit]), itemgetter("file")):
        rows = [_format_record(document) for document in documents]
        names = [name for name in _AUDIT_COLUMNS if any(row[name] is not None for row in rows)]
        parts += [line(file, "bold"), table(names, ([row[n] for n in names] for row in rows)), ""]
    more = f"These are the first {limit:,}. Narrow the filters, raise --limit or use --json."
    return Group(*parts, more) if len(records) > limit else Group(*parts[:-1])


def audit_documents(records: pa.Table) -> list[dict[str, Any]]:
    """Audit records for JSON. The value columns and an added row's cells become one `value`."""
    for name in {"key", "cells"}.intersection(records.column_names):
        struct = contiguous(records[name])
        parts = [part if _is_json(name, part.type) else as_text(part) for part in struct.flatten()]
        named = pa.StructArray.from_arrays(parts, struct.type.names, mask=struct.is_null())
        records = records.set_column(records.column_names.index(name), name, named)
    documents = records.to_pylist()
    for document in documents:
        values = [document.pop(name, None) for name in _VALUE_COLUMNS]
        document["value"] = next((value for value in values if value is not None), None)
    return documents


def of_verification(result: "Verification") -> RenderableType:
    if result.ok:
        message = f"OK: data, audit and manifest agree for {counted(result.files, 'file')}"
        return text(f"{message}; {result.compared:,} compared with the input.", "green")
    more = len(result.problems) - _MAX_PROBLEMS
    return Group(
        line(f"Verification of {result.output} failed:", "bold red"),
        *(line(f"  {problem}") for problem in result.problems[:_MAX_PROBLEMS]),
        *([f"  and {more:,} more; --json lists all."] if more > 0 else []),
    )


def of_methods(methods: "list[MethodHelp]") -> RenderableType:
    listed = table(["method", "what it does"], ([m["name"], m["summary"]] for m in methods))
    return Group(listed, "", "`impute-dask methods NAME` shows a method's options.")


def of_method(method: "MethodHelp") -> RenderableType:
    rows = []
    for option in method["options"]:
        choices = f" One of: {', '.join(option['choices'])}." if option["choices"] else ""
        rows.append([option["name"], option["default"], option["description"] + choices])
    about = text(f"{method['name']}: {method['summary']}", "bold"), text(method["details"])
    return Group(*about, "", table(["option", "default", "meaning"], rows))


def _profile_columns(profile: "Profile") -> Iterator[RenderableType]:
    from impute_dask.profiling.page import format_sentinels

    shown = profile.incomplete | {name: c for name, c in profile.columns.items() if c["sentinels"]}
    rows = [
        [
            name,
            column["kind"],
            column["missing"],
            percent(column["missing_share"]),
            format_sentinels(column),
            ", ".join(predictor["column"] for predictor in column["predictors"]),
        ]
        for name, column in list(shown.items())[:_MAX_COLUMNS]
    ]
    if rows:
        headings = ["column", "kind", "missing", "share", "sentinels?", "gaps predicted by"]
        yield from (table(headings, rows, ["missing", "share"]), "")
    if len(shown) > len(rows):
        yield f"--json has {len(shown) - len(rows):,} more columns with gaps."
    yield from without_gaps({n: c for n, c in profile.columns.items() if n not in shown})


def _profile_tables(profile: "Profile") -> Iterator[RenderableType]:
    from impute_dask.profiling.conclusions import worth_collecting

    patterns = [
        [
            quoted_list(p["missing"], 8) or "(complete rows)",
            p["rows"],
            percent(p["rows"] / profile.rows),
        ]
        for p in profile.patterns[: _MAX_LINES * bool(profile.missing)]
    ]
    worst = sorted(profile.partitions, key=lambda p: -p["missing"] / p["rows"])[:_MAX_LINES]
    partitions = [
        [p["name"], p["rows"], percent(p["missing"] / p["rows"] / len(profile.columns))]
        for p in worst
        if p["missing"] and len(worst) > 1
    ]
    classes = [
        [c["value"], c["rows"], percent(c["share"])]
        for c in (profile.target["classes"][:_MAX_COLUMNS] if profile.target else [])
    ]
    wanted = [[w["column"], w["where"], w["cells"], w["why"]] for w in worth_collecting(profile)]
    for headings, rows in (
        (["commonest patterns of gaps", "rows", "share"], patterns),
        (["partitions with most gaps", "rows", "cells missing"], partitions),
        (["class", "rows", "share"], classes),
        (["most worth collecting", "where", "gaps", "why"], wanted),
    ):
        if rows:
            yield from ("", table(headings, rows, ["rows", "share", "cells missing", "gaps"]))


def _profile_findings(profile: "Profile") -> Iterator[RenderableType]:
    from impute_dask.cli.summary import relations
    from impute_dask.profiling.conclusions import CAVEAT, describe_little_test, topics

    yield ""
    if profile.relations:
        yield from (*relations(profile.relations), "")
    for topic in topics(profile.findings):
        yield text(topic.title, "bold yellow" if topic.alarm else "bold")
        yield from (text(f"- {message}") for message in topic.messages)
        yield text(f"{topic.advice}\n".lstrip(), "dim")
    yield text(
        f"{profile.missing:,} missing cells in {profile.rows:,} rows. {profile.verdict}", "bold"
    )
    if profile.missing:
        yield from (describe_little_test(profile), CAVEAT)


def _partitions(record: "RunRecord") -> str:
    actions = {
        "wrote": record["written"],
        "held": record["held"],
        "accepted": record["accepted"],
        "removed from": record["removed"],
    }
    return "\n".join(f"{verb} {_abbreviate(names)}" for verb, names in actions.items() if names)


def _abbreviate(names: list[str]) -> str:
    if len(names) <= _MAX_NAMED:
        return ", ".join(names)
    return f"{names[0]}, ..., {names[-1]} ({len(names):,})"


def _is_json(struct: str, type_: pa.DataType) -> bool:
    """Whether JSON can hold the type. A key's floats may be infinite, so they become text."""
    return types.is_integer(type_) or (struct == "cells" and types.is_floating(type_))


def _format_record(record: dict[str, Any]) -> dict[str, Any]:
    value, uncertainty, key = record["value"], record["uncertainty"], record.get("key")
    formatted = f"{value:.15g}" if isinstance(value, float) else str(value)
    return record | {
        "row": str(record["row"]),
        "key": key and ", ".join(f"{name}={part}" for name, part in key.items()),
        "value": None if value is None else formatted,
        "uncertainty": None if uncertainty is None else number(uncertainty),
        "donors": _donors(record["donors"] or [], record["file"]) or None,
    }


def _donors(donors: list[dict[str, Any]], record_file: str) -> str:
    rows: dict[str, list[str]] = {}
    for donor in donors[:_MAX_DONORS]:
        rows.setdefault(donor["file"], []).append(str(donor["row"]))
    lines = [
        f"row{'s' * (len(numbers) > 1)} {', '.join(numbers)}"
        + f" of {file}" * (file != record_file)
        for file, numbers in rows.items()
    ]
    more = len(donors) - _MAX_DONORS
    return "\n".join(lines + [f"and {more} more"] * (more > 0))

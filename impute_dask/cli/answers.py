"""What `verify`, `methods` and `demo` show in the terminal."""

from typing import TYPE_CHECKING, Any

from rich.console import Group, RenderableType
from rich.text import Text

from impute_dask.cli.terminal import line, table, text
from impute_dask.drawing.text import counted

if TYPE_CHECKING:
    from impute_dask.auditing.verify import Verification
    from impute_dask.methods.protocol.reference import MethodHelp

_MAX_PROBLEMS = 30


def of_verdict(verdict: "Verification") -> RenderableType:
    if verdict.ok:
        said = f"OK: data, audit and manifest agree for {counted(verdict.files, 'file')}"
        return text(f"{said}; {verdict.compared:,} compared with the input.", "green")
    more = len(verdict.problems) - _MAX_PROBLEMS
    return Group(
        line(f"Verification of {verdict.output} failed:", "bold red"),
        *(line(f"  {problem}") for problem in verdict.problems[:_MAX_PROBLEMS]),
        *([f"  and {more:,} more; --json lists all."] if more > 0 else []),
    )


def of_methods(methods: "list[MethodHelp]") -> RenderableType:
    listed = table(["method", "what it does"], ([m["name"], m["summary"]] for m in methods))
    return Group(listed, "", "`impute-dask methods NAME` shows a method's options.")


def of_method(method: "MethodHelp") -> RenderableType:
    rows = (
        [
            o["name"],
            o["default"],
            o["description"] + (f" One of: {', '.join(o['choices'])}." if o["choices"] else ""),
        ]
        for o in method["options"]
    )
    about = text(f"{method['name']}: {method['summary']}", "bold"), text(method["details"])
    return Group(*about, "", table(["option", "default", "meaning"], rows))


def before_and_after(before: list[dict[str, Any]], after: list[dict[str, Any]]) -> RenderableType:
    def cell(was: Any, now: Any) -> Text:
        spelt = "-" if now is None else f"{now:.1f}" if isinstance(now, float) else now
        return text(spelt, "bold green" if was is None and now is not None else "")

    parts: list[RenderableType] = []
    for title, rows in (("Before", before), ("After", after)):
        cells = (
            [cell(old[name], row[name]) for name in row]
            for old, row in zip(before, rows, strict=True)
        )
        parts += [
            text(title, "bold"),
            table(list(before[0]), cells, numbers=list(before[0])[2:]),
            "",
        ]
    return Group(*parts)

"""Results go to stdout; progress, logs and errors go to stderr."""

import json
import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from impute_dask.drawing.text import format_cell
from impute_dask.errors import quoted_list
from impute_dask.progress import ProgressCallback

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

_PIPE_WIDTH = 160
_QUIET_SECONDS = 0.5
_LOG_SECONDS = 10
_CONTROLS = {c: repr(chr(c))[1:-1] for c in (*range(32), *range(127, 160)) if chr(c) != "\n"}

out = Console(
    markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else _PIPE_WIDTH
)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)


def text(value: object, style: str = "") -> Text:
    """Plain text, so that markup and escape codes in users' names and values have no effect."""
    return Text(str(value).translate(_CONTROLS), style)


def table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], numbers: Sequence[str] = ()
) -> Table:
    columns = (
        Column(text(h), justify="right" if h in numbers else "left", overflow="fold")
        for h in headings
    )
    grid = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for row in rows:
        grid.add_row(*(cell if isinstance(cell, Text) else text(format_cell(cell)) for cell in row))
    return grid


def line(value: str, style: str = "") -> Text:
    """Text that is never wrapped, so that a path or a recipe line can be copied."""
    shown = text(value, style)
    shown.no_wrap, shown.overflow = True, "ignore"
    return shown


def without_gaps(columns: Mapping[str, Any]) -> list[Text]:
    """List complete columns, grouped by kind."""
    kinds: dict[str, list[str]] = {}
    for name, column in columns.items():
        kinds.setdefault(column["kind"], []).append(name)
    return [text(f"No gaps ({kind}): {quoted_list(names, 12)}") for kind, names in kinds.items()]


def say(message: str) -> None:
    err.print(text(message), soft_wrap=True)


def say_error(message: str) -> None:
    err.print(Text("Error: ", "bold red") + text(message), soft_wrap=True)


def print_line(message: str) -> None:
    out.print(text(message), soft_wrap=True)


def print_json(document: Any, indent: int | None = 2) -> None:
    print(json.dumps(document, indent=indent, default=str))


def print_json_list(key: str, parts: Iterable[list[Any]]) -> None:
    """An object with one long list, of which only a part is in memory at a time."""
    print(f"{{{json.dumps(key)}: [", end="")
    for i, part in enumerate(filter(None, parts)):
        print(", " * bool(i) + json.dumps(part, default=str)[1:-1], end="")
    print("]}")


def show(result: Any, render: Callable[[Any], RenderableType], as_json: bool) -> None:
    if as_json:
        print_json(result.document())
    else:
        out.print(render(result), crop=False)


@contextmanager
def progress_display() -> Iterator[ProgressCallback]:
    """Show the package's logs and progress on stderr."""
    _avoid_pandas_import()
    logger, handler = logging.getLogger("impute_dask"), _LogHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    with ExitStack() as stack:
        stack.callback(logger.removeHandler, handler)
        yield _ProgressBars(stack)


class _LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


class _ProgressBars(ProgressCallback):
    """Draws bars once work has taken a while; without a terminal, logs a line now and then."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack, self._since = stack, time.monotonic()
        self._bars: Progress | None = None
        self._tasks: dict[str, TaskID] = {}

    def progress(self, label: str, done: int, total: int) -> None:
        waited = time.monotonic() - self._since
        if not err.is_terminal:
            if waited > _LOG_SECONDS:
                say(f"{label}: {done:,} of {total:,} tasks")
                self._since = time.monotonic()
        elif waited > _QUIET_SECONDS:
            bars = self._bars or self._start()
            if label not in self._tasks:
                self._tasks[label] = bars.add_task(label, total=total)
            if done == 0:
                bars.reset(self._tasks[label], total=total)
            bars.update(self._tasks[label], completed=done, total=total)

    def dashboard(self, url: str) -> None:
        say(f"Dask dashboard: {url}")

    def _start(self) -> "Progress":
        from rich import progress

        columns = *progress.Progress.get_default_columns(), progress.TimeElapsedColumn()
        self._bars = self._stack.enter_context(
            progress.Progress(*columns, console=err, transient=True)
        )
        return self._bars


@cache
def _avoid_pandas_import() -> None:
    """pyarrow imports pandas on its first array, only to ask whether the values are a Series.

    That is a quarter of a small run. Told once that pandas is absent, it asks no more, and still
    imports it for any call that needs it.
    """
    import pyarrow as pa

    sys.meta_path.insert(0, _NoPandas)
    try:
        pa.array([])
    finally:
        sys.meta_path.remove(_NoPandas)


class _NoPandas:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)

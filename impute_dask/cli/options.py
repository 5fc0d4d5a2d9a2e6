"""Typer parameters for the options that several commands share."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from typer import Argument, Option

from impute_dask.options import ENGINE_OPTIONS, METHOD_OPTIONS, OPTIONS, flag_of

F = TypeVar("F", bound=Callable[..., None])

_HOW, _WHERE = "How to fill", "Where to run"
_PANELS = dict.fromkeys(METHOD_OPTIONS, _HOW) | dict.fromkeys(ENGINE_OPTIONS, _WHERE)

InputArgument = Annotated[str, Argument(metavar="INPUT", help=OPTIONS["input"].help)]
OutputArgument = Annotated[str, Argument(metavar="OUTPUT", help="The output folder of a run.")]
JsonFlag = Annotated[bool, Option("--json", help="Print one JSON document, and nothing else.")]
DryRunFlag = Annotated[bool, Option("--dry-run", help="Show the plan, and write nothing.")]
PrefectFlag = Annotated[
    bool, Option("--prefect", help="Run as a Prefect flow.", rich_help_panel=_WHERE)
]


def run_options(*names: str) -> Callable[[F], F]:
    """Give a command these `OPTIONS`. It receives them in its `**values`."""

    def decorate(command: Any) -> Any:
        *declared, _ = inspect.signature(command).parameters.values()
        arguments = [p for p in declared if p.default is p.empty]
        options = [p.replace(kind=p.KEYWORD_ONLY) for p in declared[len(arguments) :]]
        parameters = [*arguments, *map(_parameter, names), *options]
        command.__signature__ = inspect.Signature(parameters)
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def _parameter(name: str) -> inspect.Parameter:
    spec, flag = OPTIONS[name], flag_of(name)
    if spec.type is bool and spec.default is None:
        flag += f"/--no-{flag[2:]}"
    option = Option(flag, metavar=spec.metavar, help=spec.help, rich_help_panel=_PANELS.get(name))
    type_: Any = list[str] if spec.type is list else spec.type
    annotation = Annotated[type_ | None, option]
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, default=spec.default, annotation=annotation)

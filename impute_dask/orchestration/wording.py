"""Rewords messages for the UI, where options are the fields of a form and commands are flows."""

import re
import shlex
from collections.abc import Container, Mapping
from dataclasses import dataclass

from impute_dask.incremental.remedies import AdviceFormatter, Command
from impute_dask.options import REPROCESS_OPTIONS, option_of
from impute_dask.recipe.jobfile import EngineSettings

_SWITCHES = ("incremental", "overwrite", "refit", "delta", "no-delta", "dry-run", "json", "prefect")
_FLOWS = {"run": "impute", "reprocess": "reprocess", "fit": "fit"}

_WORD = r"""(?:'[^']*'|"[^"]*"|[^\s'"`])+?(?=[.,;:]? |`|$)"""
_OPTION = rf"--(?:{'|'.join(_SWITCHES)})(?![\w-])|--[a-z][a-z-]*(?: (?!--){_WORD})?"
_PARTS = re.compile(
    rf"""(?P<command>(?P<tick>`)?(?:impute-dask[ ]|(?<=`))[a-z]+(?:[ ](?!--){_WORD}){{0,2}}"""
    rf"""(?:[ ](?:{_OPTION}))+(?(tick)`))"""
    r"""|(?<!\w)(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")(?!\w)"""
    r"""|(?P<verb>\b[Aa]dd )?(?<![^\s(])(?P<mark>`)?--(?P<flag>[a-z][a-z-]*)(?![\w=/])(?(mark)`)""",
    re.MULTILINE,
)
"""A command with options, a user's name in quotes, or an option by itself."""


@dataclass(frozen=True)
class FormWording(AdviceFormatter):
    fields: Container[str]
    """The parameters of the flow that is running."""

    def text(self, message: str) -> str:
        return _PARTS.sub(self._reworded, message)

    def command(self, command: Command) -> str:
        if command.name not in _FLOWS:
            return command.line()
        return f"run {_as_flow(command.name, command.options)}"

    def _reworded(self, match: re.Match[str]) -> str:
        if match["flag"]:
            verb = {"Add ": "Use ", "add ": "use "}.get(match["verb"], "")
            return verb + self._option(match["flag"])
        if not match["command"]:
            return match[0]
        name, *words = shlex.split(match["command"].strip("`").removeprefix("impute-dask "))
        if name not in _FLOWS:
            return match[0]
        options = {
            word[2:]: True if following.startswith("--") else following
            for word, following in zip(words, [*words[1:], "--"], strict=True)
            if word.startswith("--")
        }
        return _as_flow(name, options)

    def _option(self, flag: str) -> str:
        name = _field(flag)
        if flag == "incremental":
            return "the nightly flow"
        if flag.startswith("no-") and _field(flag[3:]) in self.fields:
            return f"`{_field(flag[3:])}: false`"
        if name.partition(".")[0] in self.fields:
            return f"`{name}`"
        if name in REPROCESS_OPTIONS:
            return f"the reprocess flow's `{name}`"
        return f"the command line's --{flag}"


def _field(flag: str) -> str:
    name = option_of(f"--{flag}")
    return f"engine.{name}" if name in EngineSettings.model_fields else name


def _as_flow(command: str, options: Mapping[str, str | bool]) -> str:
    values = {_field(flag): value for flag, value in options.items()}
    flow = "nightly" if values.pop("incremental", False) else _FLOWS[command]
    fields = [
        f"{name}: {'true' if value is True else repr(value)}" for name, value in values.items()
    ]
    if flow == "reprocess" and not {"start", "end"} & values.keys():
        fields.append("no start or end")  # a deployment may have a range of its own
    return f"the {flow} flow" + f" ({', '.join(fields)})" * bool(fields)

"""Reads YAML with the line of each setting, and collects validation errors to report at once.

Scalars stay text, because YAML's own guesses damage data: `no` would be false and `00123` a
number. What a scalar means is decided by its setting, or by its column's type.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import Any

from impute_dask.errors import RecipeError

SettingPath = tuple[str | int, ...]


MAX_BYTES = 2 * 2**20
_MAX_SETTINGS = 200_000
_MAX_DEPTH = 20
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},0\d\d(\.\d+)?")
"""Unlike 99,999, this cannot be meant as a list."""


@dataclass(frozen=True)
class Origin:
    """Where a document came from, and the line of each of its settings."""

    name: str = "the recipe"
    lines: Mapping[SettingPath, int] = field(default_factory=dict)

    def line(self, path: SettingPath) -> int:
        """The line of the setting, or of the nearest one around it; 0 if unknown."""
        return next(
            (self.lines[p] for n in range(len(path), 0, -1) if (p := path[:n]) in self.lines), 0
        )


@dataclass
class ValidationErrors:
    origin: Origin = field(default_factory=Origin)
    found: dict[tuple[SettingPath, str], None] = field(default_factory=dict)

    def add(self, path: Sequence[str | int], message: str) -> None:
        self.found[tuple(path), message] = None

    def raise_any(self) -> None:
        if not self.found:
            return
        count = "1 mistake" if len(self.found) == 1 else f"{len(self.found)} mistakes"
        lines = [f"{count} in {self.origin.name}:"]
        for path, message in sorted(self.found, key=lambda error: self.origin.line(error[0])):
            line = f"line {number}, " if (number := self.origin.line(path)) else ""
            lines.append(f"  {line}{_format_path(path)}: {message}")
        raise RecipeError("\n".join(lines))


def _format_path(path: SettingPath) -> str:
    if len(path) > 1 and path[0] == "steps" and isinstance(path[1], int):
        step, rest = f"step {path[1] + 1}", _format_path(path[2:]) if path[2:] else ""
        return f"{step}, {rest}" if rest else step
    return ".".join(part for part in path if isinstance(part, str)) or "top level"


def _misreading(node: Any) -> str | None:
    """How YAML would read a node otherwise than its writer meant."""
    if node.tag.startswith("!"):
        return f"YAML takes {node.tag!r} for a tag. Put the text in quotes."
    if not getattr(node, "flow_style", False):
        return None
    items = chain.from_iterable(node.value) if node.id == "mapping" else node.value
    for a, b in pairwise(items):
        if a.id == b.id == "scalar" and not (a.style or b.style):
            if a.value.count("(") > a.value.count(")") and b.value:
                return f"the comma after {a.value!r} ends it. Put the whole text in quotes."
            is_joined = b.start_mark.index == a.end_mark.index + 1
            if (
                node.id == "sequence"
                and is_joined
                and _THOUSANDS.fullmatch(number := f"{a.value},{b.value}")
            ):
                return f"{number} would be two values. Write no comma in a number."
    return None


def read_yaml(source: bytes | str, name: str) -> tuple[Any, Origin]:
    from ruamel.yaml import YAML, MappingNode, SequenceNode, YAMLError

    if len(source) > MAX_BYTES:
        raise RecipeError(f"{name} is larger than {MAX_BYTES >> 20} MiB. Is it the right file?")
    lines: dict[SettingPath, int] = {}
    too_large = RecipeError(
        f"{name} nests deeper than {_MAX_DEPTH} levels or has more than {_MAX_SETTINGS:,} "
        "settings. Check its anchors and brackets."
    )

    def convert(node: Any, path: SettingPath) -> Any:
        lines.setdefault(path, node.start_mark.line + 1)
        if len(path) > _MAX_DEPTH or len(lines) > _MAX_SETTINGS:
            raise too_large
        if problem := _misreading(node):
            raise RecipeError(f"{name}, line {node.start_mark.line + 1}: {problem}")
        if isinstance(node, SequenceNode):
            return [convert(item, (*path, i)) for i, item in enumerate(node.value)]
        if not isinstance(node, MappingNode):
            is_word = node.value == "NULL" and not {"missing_values", "levels"}.isdisjoint(path)
            return None if node.tag == "tag:yaml.org,2002:null" and not is_word else node.value
        settings: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key.value, str):
                raise RecipeError(f"{name}, line {line}: a setting's name must be plain text.")
            if key.value in settings:
                raise RecipeError(f"{name}, line {line}: {key.value!r} is set twice. Keep one.")
            has_no_colon = value.start_mark.index == value.end_mark.index == key.end_mark.index
            may_be_bare = (
                "where" in path[-1:] and ":" not in key.value and not any(settings.values())
            )
            if node.flow_style and has_no_colon and not may_be_bare:
                raise RecipeError(
                    f"{name}, line {line}: {key.value!r} has no value. Inside braces, put a space "
                    "after each colon, a list in [brackets], and no comma in a number."
                )
            lines[*path, key.value] = line
            item = convert(value, (*path, key.value))
            if key.tag == "tag:yaml.org,2002:merge" and isinstance(item, dict):
                merged |= item
            else:
                settings[key.value] = item
        return merged | settings

    try:
        root = YAML(typ="safe", pure=True).compose(source)
    except RecursionError:
        raise too_large from None
    except YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        if mark is None:
            raise RecipeError(f"{name} is not UTF-8 text. Save it as UTF-8.") from error
        raise RecipeError(
            f"{name}, line {mark.line + 1}: this is not valid YAML ({problem}). Indent with "
            "spaces, close each bracket, and quote the whole of a text that holds "
            ": # , [ ] { } ? or `."
        ) from error
    return None if root is None else convert(root, ()), Origin(name, lines)

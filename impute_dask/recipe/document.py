"""YAML as plain lists, dictionaries and text, with the line of each setting.

Scalars stay text, because YAML's own guesses damage data: `no` would be false and `00123` a
number. What a scalar means is decided by its setting, or by its column's type.
"""

from typing import Any

from impute_dask.errors import RecipeError
from impute_dask.recipe.mistakes import Origin, Path

MOST_BYTES = 2 * 2**20
_MOST_SETTINGS = 200_000
_MOST_DEPTH = 20


def read_yaml(source: bytes | str, name: str) -> tuple[Any, Origin]:
    from ruamel.yaml import YAML, MappingNode, SequenceNode, YAMLError

    if len(source) > MOST_BYTES:
        raise RecipeError(f"{name} is larger than {MOST_BYTES >> 20} MiB. Is it the right file?")
    lines: dict[Path, int] = {}
    too_much = RecipeError(
        f"{name} nests deeper than {_MOST_DEPTH} levels or has more than {_MOST_SETTINGS:,} "
        "settings. Check its anchors and brackets."
    )

    def plain(node: Any, path: Path) -> Any:
        lines.setdefault(path, node.start_mark.line + 1)
        if len(path) > _MOST_DEPTH or len(lines) > _MOST_SETTINGS:
            raise too_much
        if isinstance(node, SequenceNode):
            return [plain(item, (*path, i)) for i, item in enumerate(node.value)]
        if not isinstance(node, MappingNode):
            return None if node.tag == "tag:yaml.org,2002:null" else node.value
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key.value, str):
                raise RecipeError(f"{name}, line {line}: a setting's name must be plain text.")
            if key.value in own:
                raise RecipeError(f"{name}, line {line}: {key.value!r} is set twice. Keep one.")
            has_no_colon = value.start_mark.index == value.end_mark.index == key.end_mark.index
            if node.flow_style and has_no_colon and (":" in key.value or "where" not in path[-1:]):
                raise RecipeError(
                    f"{name}, line {line}: {key.value!r} has no value. Inside braces, put a space "
                    "after each colon, a list in [brackets], and no comma in a number."
                )
            lines[*path, key.value] = line
            item = plain(value, (*path, key.value))
            if key.tag == "tag:yaml.org,2002:merge" and isinstance(item, dict):
                merged |= item
            else:
                own[key.value] = item
        return merged | own

    try:
        root = YAML(typ="safe", pure=True).compose(source)
    except RecursionError:
        raise too_much from None
    except YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        if mark is None:
            raise RecipeError(f"{name} is not UTF-8 text. Save it as UTF-8.") from error
        raise RecipeError(
            f"{name}, line {mark.line + 1}: this is not valid YAML ({problem}). Indent with "
            "spaces, close each bracket, and quote text that holds : # , [ ] { } or ?."
        ) from error
    return None if root is None else plain(root, ()), Origin(name, lines)

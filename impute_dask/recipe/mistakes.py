"""Collects what is wrong with a recipe, so that all of it is reported at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from impute_dask.errors import RecipeError

Path = tuple[str | int, ...]


@dataclass(frozen=True)
class Origin:
    """Where a document came from, and the line of each of its settings."""

    name: str = "the recipe"
    lines: Mapping[Path, int] = field(default_factory=dict)

    def line(self, path: Path) -> int:
        """The line of the setting, or of the nearest one around it; 0 if unknown."""
        return next(
            (self.lines[p] for n in range(len(path), 0, -1) if (p := path[:n]) in self.lines), 0
        )


@dataclass
class Mistakes:
    origin: Origin = field(default_factory=Origin)
    found: dict[tuple[Path, str], None] = field(default_factory=dict)

    def add(self, path: Sequence[str | int], message: str) -> None:
        self.found[tuple(path), message] = None

    def raise_any(self) -> None:
        if not self.found:
            return
        count = "1 mistake" if len(self.found) == 1 else f"{len(self.found)} mistakes"
        lines = [f"{count} in {self.origin.name}:"]
        for path, message in sorted(self.found, key=lambda found: self.origin.line(found[0])):
            line = f"line {number}, " if (number := self.origin.line(path)) else ""
            lines.append(f"  {line}{_spell(path)}: {message}")
        raise RecipeError("\n".join(lines))


def _spell(path: Path) -> str:
    if len(path) > 1 and path[0] == "steps" and isinstance(path[1], int):
        step, rest = f"step {path[1] + 1}", _spell(path[2:]) if path[2:] else ""
        return f"{step}, {rest}" if rest else step
    return ".".join(part for part in path if isinstance(part, str)) or "top level"

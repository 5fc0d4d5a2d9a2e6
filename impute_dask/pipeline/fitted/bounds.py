"""The declared bounds on a column's fills, with those that follow from other columns' bounds."""

from collections.abc import Mapping
from typing import TypeAlias

import pyarrow as pa

from impute_dask.recipe import Recipe
from impute_dask.table.literals import parse

Bound: TypeAlias = str | pa.Array
"""A column's name, or one fixed value."""


class Bounds:
    """`start: {max: end}` also keeps a filled `end` from lying below `start`, and so on."""

    def __init__(self, recipe: Recipe, types: Mapping[str, pa.DataType]) -> None:
        self._below: dict[str, list[Bound]] = {}
        self._above: dict[str, list[Bound]] = {}
        for name, rule in recipe.columns.items():
            for text, own, mirror in (
                (rule.min, self._below, self._above),
                (rule.max, self._above, self._below),
            ):
                if text is None or name not in types:
                    continue
                own.setdefault(name, []).append(text if text in types else parse(text, types[name]))
                if text in types:
                    mirror.setdefault(text, []).append(name)

    def lower(self, name: str) -> list[Bound]:
        return _reachable(self._below, name)

    def upper(self, name: str) -> list[Bound]:
        return _reachable(self._above, name)

    def is_fixed(self, name: str) -> tuple[bool, bool]:
        """Whether the column's own min and max are declared as values."""
        below, above = (
            any(not isinstance(bound, str) for bound in side.get(name, []))
            for side in (self._below, self._above)
        )
        return below, above


def _reachable(edges: Mapping[str, list[Bound]], start: str) -> list[Bound]:
    names, fixed = [start], list[Bound]()
    for name in names:
        for bound in edges.get(name, []):
            if not isinstance(bound, str):
                fixed.append(bound)
            elif bound not in names:
                names.append(bound)
    return [*names[1:], *fixed]

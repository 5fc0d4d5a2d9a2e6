"""Conditions on rows. They are data: nothing here is evaluated as code."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types
from pydantic import BaseModel, ConfigDict, Field, model_validator

from impute_dask.table.arrays import codes, decoded, is_present, is_true
from impute_dask.table.batch import Batch, Column
from impute_dask.table.literals import LiteralText, LiteralTexts, parse
from impute_dask.table.numbers import floats, is_quantity

_COMPARISONS = {"lt": pc.less, "le": pc.less_equal, "gt": pc.greater, "ge": pc.greater_equal}
_ALIASES = {
    "=": "eq", "==": "eq", "!=": "ne", "<": "lt", "<=": "le", "lte": "le",
    ">": "gt", ">=": "ge", "gte": "ge",
}  # fmt: skip


class Condition(BaseModel):
    """Tests of one column, all of which must hold. A missing cell passes only `missing`."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        defer_build=True,
        validate_by_name=True,
        serialize_by_alias=True,
    )

    eq: LiteralText | None = None
    ne: LiteralText | None = None
    among: LiteralTexts | None = Field(None, alias="in")
    not_in: LiteralTexts | None = None
    lt: LiteralText | None = None
    le: LiteralText | None = None
    gt: LiteralText | None = None
    ge: LiteralText | None = None
    missing: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        if isinstance(value, Mapping):
            if not value or any(item is None for item in value.values()):
                raise ValueError("each test needs a value, as in {ge: 18}")
            return {_ALIASES.get(key, key): item for key, item in value.items()}
        if isinstance(value, list | tuple | set):
            return {"in": value}
        if value is None or value in ("missing", "present"):
            return {"missing": value != "present"}
        return {"eq": value}

    @classmethod
    def __get_pydantic_json_schema__(cls, core: Any, handler: Any) -> dict[str, Any]:
        tests = dict(handler.resolve_ref_schema(handler(core)))
        tests["properties"] |= {key: tests["properties"][test] for key, test in _ALIASES.items()}
        return {"anyOf": [tests, {"type": ["string", "number", "boolean", "null", "array"]}]}

    def problems(self, type_: pa.DataType) -> Iterator[str]:
        """Why the condition cannot test a column of this type."""
        single = [getattr(self, test) for test in ("eq", "ne", *_COMPARISONS)]
        for text in [*single, *(self.among or []), *(self.not_in or [])]:
            try:
                if text is not None:
                    parse(text, type_)
            except ValueError as error:
                yield f"{error}. To compare, write for example {{ge: 18}}."

    def bounds(self) -> dict[str, str]:
        """The value of each comparison that it makes."""
        return {test: text for test in _COMPARISONS if (text := getattr(self, test)) is not None}

    def matches(self, array: pa.Array, levels: pa.Array | None = None) -> np.ndarray:
        """Comparisons follow the order of `levels`. A value that is not among them passes none."""
        mask = is_present(array) != bool(self.missing)
        for texts, wanted in (
            (None if self.eq is None else [self.eq], True),
            (None if self.ne is None else [self.ne], False),
            (self.among, True),
            (self.not_in, False),
        ):
            if texts is not None:
                mask &= (position_among(array, texts) >= 0) == wanted
        for test, text in self.bounds().items():
            cells, bound = array, parse(text, array.type)
            if levels is not None and not _is_ascending(levels) and codes(bound, levels)[0] >= 0:
                ranks = codes(cells, levels)
                cells, bound = pa.array(ranks, mask=ranks < 0), pa.array(codes(bound, levels))
            mask &= is_true(_COMPARISONS[test](decoded(cells), bound[0]))
        return mask


Where = dict[str, Condition]


def matches(where: Where, batch: Batch, columns: Mapping[str, Column]) -> np.ndarray:
    """A mask of the rows that meet every condition."""
    mask = np.ones(len(batch), bool)
    for name, condition in where.items():
        mask &= condition.matches(batch[name], columns[name].levels if name in columns else None)
    return mask


def _is_ascending(levels: pa.Array) -> bool:
    """Whether they are numbers in their own order, which also places any other number."""
    return is_quantity(levels.type) and bool((np.diff(floats(levels)) > 0).all())


def position_among(array: pa.Array, texts: list[str]) -> np.ndarray:
    """For each cell, the position of the text that parses to its value, or -1."""
    if not texts or array.null_count == len(array):
        return np.full(len(array), -1)
    if types.is_floating(array.type):
        array = pc.add(
            array, pa.scalar(0, array.type)
        )  # -0.0 + 0 is 0.0, and the two hash differently
    return codes(array, pa.concat_arrays([parse(text, array.type) for text in texts]))

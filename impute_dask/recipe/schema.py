"""The recipe as a pydantic model."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationInfo,
    field_validator,
    model_validator,
)

from impute_dask import methods
from impute_dask.errors import suggest
from impute_dask.methods.protocol import Method
from impute_dask.table.expressions import columns_of, parse_comparisons, parse_expression, quote
from impute_dask.table.literals import LiteralText, LiteralTexts, Names, as_list
from impute_dask.table.where import Where

_METHOD_SYNONYMS = {
    "ffill": "locf", "pad": "locf", "forward": "locf", "forward_fill": "locf",
    "bfill": "nocb", "backfill": "nocb", "backward": "nocb", "backward_fill": "nocb",
    "most_frequent": "mode", "average": "mean", "avg": "mean", "zero": "constant",
    "linear": "interpolate", "iterative": "mice", "pmm": "mice", "dropna": "drop_rows",
    "rf": "missforest", "random_forest": "missforest", "lightgbm": "boost", "xgboost": "boost",
}  # fmt: skip
"""What pandas, Polars, scikit-learn and mice call our methods."""


def _parsed_by(parser: Callable[[str], object]) -> AfterValidator:
    def check(text: str) -> str:
        parser(text)
        return text

    return AfterValidator(check)


Share = Annotated[float, Field(ge=0, le=1)]
_AnyCase = BeforeValidator(lambda word: word.strip().lower() if isinstance(word, str) else word)
Level = Annotated[Literal["fail", "warn", "ignore"], _AnyCase]
ExpressionText = Annotated[LiteralText, _parsed_by(parse_expression)]
RuleTexts = Annotated[
    list[Annotated[str, _parsed_by(parse_comparisons)]],
    BeforeValidator(as_list, json_schema_input_type=list[str] | str),
]
DeclaredKind = Annotated[Literal["number", "category", "ordinal", "identifier", "text"], _AnyCase]
RemovalPolicy = Annotated[Literal["fail", "keep", "drop"], _AnyCase]


class StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class ColumnRule(StrictModel):
    kind: DeclaredKind | None = Field(None, description="Overrides the inferred kind.")
    levels: LiteralTexts = Field([], description="An ordinal's values, from lowest to highest.")
    period: float | None = Field(
        None, gt=0, allow_inf_nan=False, description="The number wraps around here, as angles do."
    )
    derive: ExpressionText | None = Field(None, description="Compute its gaps from other columns.")
    min: LiteralText | None = Field(None, description="No fill is below this value or column.")
    max: LiteralText | None = Field(None, description="No fill is above this value or column.")
    fill: bool | None = Field(None, description="Whether steps that name no columns fill this one.")
    predictor: bool | None = Field(None, description="Whether models may learn from this column.")
    where: Where = Field({}, description="In other rows the value does not exist.")
    aliases: Names = Field([], description="Other names under which files have this column.")

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if (self.kind == "ordinal") != bool(self.levels) or len(self.levels) == 1:
            raise ValueError(
                "write a kind and a list, as in {kind: ordinal, levels: [low, medium, high]}"
            )
        if self.period and (
            self.min or self.max or self.derive or self.kind not in (None, "number")
        ):
            raise ValueError(
                "a number with a `period` takes no `min`, `max`, `derive` or other kind"
            )
        if self.derive and self.fill is False:
            raise ValueError("`derive` fills it, and `fill: false` forbids that. Keep one")
        return self


class Checks(StrictModel):
    max_filled: Share | dict[str, Share] | None = Field(
        None, description="The largest share of a column to fill, overall and in each partition."
    )
    max_unfilled: Share | dict[str, Share] | None = Field(
        None, description="The largest share of a column that may be left missing."
    )
    drift: Level = Field("warn", description="When new data differs from what was fitted.")
    outage: Level | None = Field(
        None,
        description="When a mostly present column is nearly blank, or its gaps have turned into a "
        "sentinel. Default: an incremental run fails.",
    )
    volume: Level = Field("warn", description="When a partition has far fewer rows than usual.")
    doubts: Annotated[Literal["warn", "ignore"], _AnyCase] = Field(
        "warn", description="When values look like codes for a gap, or a column seems mistyped."
    )
    replaced: RemovalPolicy = Field(
        "fail",
        description="When a published file has left a partition that has others: keep its rows "
        "(a landing folder), or drop them (a table that is overwritten or compacted).",
    )
    deleted: RemovalPolicy | None = Field(
        None,
        description="When a whole partition has left the input. Default: keep its rows if "
        "`replaced` is set, else fail.",
    )


def method_class(name: Any) -> type[Method]:
    """The method that users mean by a name, in any letter case."""
    normalized = str(name).strip().lower().replace("-", "_")
    if normalized not in methods.names():
        meant = _METHOD_SYNONYMS.get(normalized, normalized)
        hint = suggest(meant, methods.names(), "`impute-dask methods` lists them.")
        raise ValueError(f"there is no method {name!r}. {hint}")
    return methods.lookup(normalized)


def _step(value: Any) -> Method:
    if isinstance(value, Method):
        return value
    options = dict(value) if isinstance(value, Mapping) else {"method": value}
    if "method" not in options:
        raise ValueError("a step needs a `method`, as in {method: median}")
    return method_class(options.pop("method")).model_validate(options)


def _step_document(step: Method) -> dict[str, Any]:
    return {"method": step.name, **step.model_dump(mode="json", exclude_defaults=True)}


class _AnyMethod:
    """For editors: a method's name, or any method with its options."""

    def __get_pydantic_json_schema__(self, core: Any, handler: Any) -> dict[str, Any]:
        choices = []
        for name in methods.names():
            options = handler.resolve_ref_schema(
                handler(methods.lookup(name).__pydantic_core_schema__)
            )
            properties = {"method": {"const": name}} | options["properties"]
            required = ["method", *options.get("required", [])]
            choices.append(options | {"properties": properties, "required": required})
        return {"anyOf": [{"enum": methods.names()}, *choices]}


Step = Annotated[Method, PlainValidator(_step), PlainSerializer(_step_document), _AnyMethod()]
Steps = Annotated[list[Step], BeforeValidator(as_list, json_schema_input_type=list[Step])]


class Recipe(StrictModel):
    key: Names = Field([], description="Unique columns that name each row in the audit.")
    target: str | None = Field(None, description="The label: never filled, and no predictor.")
    entity: Names | None = Field(
        None,
        description="The columns that name one thing, such as a patient; [] for none. It is a "
        "series' `by`, unless the step says otherwise. Default: `auto` finds it.",
    )
    time: str | None = Field(
        None, description="The column that orders an entity's rows, and a series' `order_by`."
    )
    missing_values: dict[str, LiteralTexts] = Field(
        {}, description="For each column, the values that mean missing besides null and NaN."
    )
    columns: dict[str, ColumnRule] = Field({}, description="Rules for single columns.")
    rules: RuleTexts = Field([], max_length=1_000, description="What every filled row must keep.")
    infer: bool = Field(
        True, description="Whether kinds, grids, sentinels and relations are found from values."
    )
    steps: Steps = Field(
        default_factory=lambda: [_step(methods.DEFAULT)],
        validate_default=True,
        min_length=1,
        max_length=500,
        description="In order; each sees what the earlier ones did.",
    )
    checks: Checks = Field(
        Checks.model_construct(), description="What stops a run from publishing."
    )

    @field_validator("steps")
    @classmethod
    def _inherit(cls, steps: list[Method], info: ValidationInfo) -> list[Method]:
        def completed(step: Method) -> Method:
            defaults = step.inherited(info.data.get("entity"), info.data.get("time"))
            new = {
                k: v
                for k, v in defaults.items()
                if v is not None and k not in step.model_fields_set
            }
            return step.model_copy(update=new) if new else step

        if info.data.get("time") in (info.data.get("entity") or []):
            raise ValueError("one column cannot be both in `entity` and the `time`. Keep one")
        return list(map(completed, steps))

    def rule(self, column: str) -> ColumnRule:
        return self.columns.get(column) or _NO_RULE

    def series_steps(self) -> dict[int, Method]:
        """By position, the steps whose fills come from other rows of the same dataset."""
        return {number: step for number, step in enumerate(self.steps) if step.is_series}

    def rebalancing_step(self) -> Method | None:
        return self.steps[-1] if self.steps[-1].rebalances else None

    def equations(self) -> dict[str, str]:
        """Each derived column's `derive`, as a rule."""
        derived = ((name, rule.derive) for name, rule in self.columns.items() if rule.derive)
        return {name: f"{quote(name)} == {expression}" for name, expression in derived}

    def rule_columns(self) -> list[str]:
        """The columns that `rules` and `derive` name."""
        texts = [*self.rules, *self.equations().values()]
        sides = (part.difference for text in texts for part in parse_comparisons(text))
        return list(dict.fromkeys(name for side in sides for name in columns_of(side)))

    def wheres(self) -> list[Where]:
        return [*(rule.where for rule in self.columns.values()), *(s.where for s in self.steps)]

    def named_fills(self) -> set[str]:
        """The columns that the recipe asks to fill, whatever their kind."""
        names = {name for name, rule in self.columns.items() if rule.fill or rule.derive}
        return names.union(*(step.columns or [] for step in self.steps if step.fills))

    def aliases(self) -> dict[str, str]:
        """The column that each alias stands for."""
        return {alias: name for name, rule in self.columns.items() for alias in rule.aliases}

    def mentioned(self) -> set[str]:
        """Every text that may name a column. A bound is a column's name or a value."""
        names = {*self.key, self.target, *self.missing_values, *self.columns, *self.rule_columns()}
        names |= {*(self.entity or []), self.time}
        for rule in self.columns.values():
            names |= {*rule.where, rule.min, rule.max}
        for step in self.steps:
            names.update(*step.references().values())
        return {name for name in names if name is not None}

    def document(self) -> dict[str, Any]:
        """The recipe as JSON values, without what is left at its default."""
        steps = [_step_document(step) for step in self.steps]
        for step, options in zip(self.steps, steps, strict=True):
            for option, inherited in step.inherited(self.entity, self.time).items():
                if inherited is not None:  # it is this recipe's default
                    options[option] = getattr(step, option)
                    if options[option] == inherited:
                        del options[option]
        settings = self.model_dump(mode="json", exclude_defaults=True, exclude={"steps"})
        return settings | {"steps": steps}


_NO_RULE = ColumnRule.model_construct()

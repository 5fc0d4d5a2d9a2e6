"""A method is its options and up to three verbs: `fit`, `prepare` and `apply`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field

from impute_dask.stats.data import Data
from impute_dask.table.batch import Batch, Column
from impute_dask.table.edits import Edits
from impute_dask.table.literals import Names
from impute_dask.table.where import Where


class Method(BaseModel, ABC):
    """The fields are the step's options. They and the docstring are the help that users read."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        defer_build=True,
        validate_by_name=True,
        serialize_by_alias=True,
    )

    name: ClassVar[str]
    fills: ClassVar[bool] = True
    """False for a method that removes data instead: it may be given columns of any kind."""
    needs_observed: ClassVar[bool] = True
    """Whether a column must have an observed value for the method to fill it."""
    averages: ClassVar[bool] = False
    """Whether it computes with values. It then sees ordinals as ranks, and angles on a circle."""
    changes_rows: ClassVar[bool] = False
    selects_rows: ClassVar[bool] = False
    """Whether it drops rows for their gaps, so that the report should show the selection bias."""
    rebalances: ClassVar[bool] = False
    """A last step that needs the recipe's target."""
    example: ClassVar[dict[str, Any]] = {}
    """The options that it needs to run on the table of `impute_dask.testing`."""
    is_series: ClassVar[bool] = False
    """Whether fills come from the rows around them, and not from the rows that were fitted."""

    columns: Names | None = Field(
        None, min_length=1, description="The columns to work on. Default: all that are safe to."
    )
    where: Where = Field({}, description="Change only the rows that meet these conditions.")
    indicator: bool = Field(
        False, description="Add a boolean COLUMN_missing for each column that had gaps."
    )

    def fit(self, data: Data) -> Any:
        """Learn a model that can be saved (see `stored`) and applied to any dataset."""
        return None

    def prepare(self, model: Any, data: Data) -> Mapping[int, Any]:
        """Compute what each batch must know of the others. Redone for each dataset."""
        return {}

    @abstractmethod
    def apply(self, model: Any, batch: Batch, context: Any) -> Edits:
        """Say how to fill `batch.gaps`. Must be pure."""

    def references(self) -> dict[str, list[str]]:
        """The columns that the options name, by option."""
        return {"columns": self.columns or [], "where": list(self.where)}

    def default_targets(
        self, safe: list[str], removable: list[str], labels: set[str | None]
    ) -> list[str]:
        """The columns to work on if `columns` names none. It may fill the `safe` ones, and remove
        data for the gaps of `removable` ones. `labels` are the recipe's key and target."""
        return safe

    def choose_predictors(self, default: list[str], label: str | None) -> list[str]:
        """The columns to learn from. `label` is the recipe's target, which `default` lacks."""
        return default

    def uses_log_scale(self) -> bool:
        """Whether it should see skewed positive numbers as their logarithms."""
        return False

    def related_columns(self) -> list[str] | None:
        """The columns whose found relations may change its fills. None for all."""
        return None if self.needs_observed else []

    def has_work(self, gaps: Mapping[str, Any]) -> bool:
        """Whether `apply` is called on a batch with these gaps."""
        return bool(gaps)

    def inputs(self, data: Data) -> list[str]:
        """The columns that `apply` reads, besides those it fills."""
        named = self.references()
        return [name for option in named if option != "columns" for name in named[option]]

    def inherited(self, entity: list[str] | None, time: str | None) -> dict[str, Any]:
        """The options for which the recipe's `entity` and `time` are the defaults."""
        return {}

    def may_use_context(self) -> bool:
        """Whether `fit` looks for an entity and a time, so that fills may come from other rows."""
        return False

    def row_by_row(self) -> Self:
        """The step without any context that it was not told of."""
        return self

    def context_columns(self, model: Any) -> list[str]:
        """The keys by which a fitted model finds those rows. Empty if it fills row by row."""
        return []

    def objection(self, column: Column) -> str | None:
        """Why these options cannot fill the column, if they cannot."""
        return None

    def dropped_columns(self, model: Any) -> list[str]:
        return []

    def varied_columns(self, model: Any) -> list[str]:
        """The columns, besides the key, in which its added rows differ from their parents."""
        return []

    def applies_to_new_data(self) -> bool:
        return True

    def is_random(self) -> bool:
        """Whether its fills are draws, so that imputations under other seeds differ."""
        return bool(getattr(self, "draw", False))

    def drawing(self) -> Self:
        """The step as it runs for multiple imputation: with `draw` on, if it has that option."""
        is_open = "draw" in type(self).model_fields.keys() - self.model_fields_set
        return self.model_copy(update={"draw": True}) if is_open else self

    def diagnostics(self, model: Any) -> dict[str, Any]:
        """Facts about the fit, as JSON values, for the manifest."""
        return {}

    def passes(self, data_rows: int) -> tuple[int, int]:
        """The fewest and the most times that `fit` and `prepare` read the data."""
        return 0, 0

    def memory(self, data_rows: int, columns: int) -> int:
        """The bytes that a worker needs besides its batch."""
        return 0


class Grouped(Method, ABC):
    """A method that can work within groups."""

    by: Names = Field([], description="Work within each group of these columns' values.")

    def references(self) -> dict[str, list[str]]:
        return super().references() | {"by": self.by}

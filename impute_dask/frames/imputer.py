"""`Imputer`: any method or recipe as a scikit-learn transformer."""

import logging
import sys
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from impute_dask.errors import InputError, quoted_list
from impute_dask.frames import impute
from impute_dask.frames.adapters import array_names, library_of
from impute_dask.pipeline.job import MethodSpec, RecipeLike

logger = logging.getLogger(__name__)


class Imputer(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Fills gaps with a `method` and its options as keywords, or with a `recipe`.

    A data frame may have columns of any type and comes back as the same kind of frame; an array
    comes back as an array of floats. Rows are never dropped or added. The next estimator may not
    take NaN, so a `method` also fills the groups that never observe a column. `auto` fills row by
    row, unless it is given an `entity` or a `time`.
    """

    def __init__(
        self,
        method: str | None = None,
        *,
        recipe: RecipeLike | None = None,
        random_state: Any = 0,
        **options: Any,
    ) -> None:
        self.method = method
        self.recipe = recipe
        self.random_state = random_state
        self._options = options

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return dict(super().get_params(deep)) | self._options

    def set_params(self, **params: Any) -> Self:
        declared = {name: params.pop(name) for name in super().get_params(False) if name in params}
        self._options = self._options | params
        super().set_params(**declared)
        return self

    def fit(self, X: Any, y: Any = None) -> Self:
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        spec = MethodSpec(self.method, self._options, self.recipe, seed=int(seed))
        recipe, errors = spec.parse_recipe()
        errors.raise_any()
        if changing := [step.name for step in recipe.steps if step.changes_rows]:
            raise InputError(
                f"{changing[0]} changes rows, which a transformer may not. Use `impute` for it."
            )
        # A test row must not depend on the rows that it is transformed with, unless that is asked.
        steps = [step.row_by_row() for step in recipe.steps]
        spec = MethodSpec(recipe=recipe.model_copy(update={"steps": steps}), seed=spec.seed)
        model = impute.fit(self._checked(X, reset=True), spec)
        self.model_ = replace(model, structural_gaps=[]) if self.recipe is None else model
        summaries = model.summaries.items()
        if empty := [n for n, s in summaries if not s.observed and n not in model.filled_columns]:
            logger.warning(
                "Gaps will stay in %s, where fit saw no value. Drop such a column, or end a recipe "
                "with a `constant` step.",
                quoted_list(empty),
            )
        return self

    def transform(self, X: Any) -> Any:
        check_is_fitted(self)
        return impute.apply(self.model_, self._checked(X, reset=False))

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        given = super().get_feature_names_out(input_features)
        names = dict(zip(self._columns, given, strict=True))
        kept = [name for column, name in names.items() if column not in self.model_.dropped_columns]
        flags = [
            f"{names[column]}_missing" for step in self.model_.steps for column in step.indicated
        ]
        return np.array([*kept, *flags], object)

    def _checked(self, X: Any, reset: bool) -> Any:
        if library_of(X):
            validate_data(self, X, reset=reset, skip_check_array=True)
            if reset:
                self._columns = [str(name) for name in getattr(X, "column_names", X.columns)]
            return X
        if getattr(X, "dtype", None) == np.dtype(object) and (pd := sys.modules.get("pandas")):
            X = np.where(pd.isna(X), np.nan, X)  # pd.NA cannot be converted to a float
        dtypes = [np.float64, np.float32]
        values = validate_data(self, X, reset=reset, dtype=dtypes, ensure_all_finite="allow-nan")
        if reset:
            self._columns = array_names(values.shape[1])
        return values

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

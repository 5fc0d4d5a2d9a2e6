"""Recipes: what to fill, and how."""

from impute_dask.recipe.document import MAX_BYTES
from impute_dask.recipe.reading import from_document, from_settings, from_yaml
from impute_dask.recipe.schema import ColumnRule, Recipe

__all__ = ["MAX_BYTES", "ColumnRule", "Recipe", "from_document", "from_settings", "from_yaml"]

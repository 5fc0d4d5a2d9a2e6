"""The `doubts` check: undeclared sentinels, mistyped columns and values that match no cell."""

from collections.abc import Iterator

from impute_dask.errors import quoted_list
from impute_dask.pipeline.findings import findings
from impute_dask.pipeline.model import Model

_WARNINGS = "unmatched", "sentinel", "mistyped"
_MAX_WARNINGS = 10  # of one kind


def data_quality_warnings(model: Model) -> Iterator[str]:
    """The findings on values and on the recipe, each with its advice."""
    found = findings(model, ())
    for kind in _WARNINGS:
        of_kind = [finding for finding in found if finding["kind"] == kind]
        for finding in of_kind[:_MAX_WARNINGS]:
            yield finding["message"] + f" {finding['advice']}" * (kind != "unmatched")
        if others := [finding["columns"][0] for finding in of_kind[_MAX_WARNINGS:]]:
            yield f"Likewise {quoted_list(others)}. `impute-dask profile` lists them all."

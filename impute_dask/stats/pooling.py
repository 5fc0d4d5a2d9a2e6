"""Rubin's rules: one estimate and one interval from the analyses of several imputations."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from impute_dask.errors import InputError


@dataclass(frozen=True)
class Pooled:
    """Each field has one entry for each of `terms`, or is a float if the estimates were."""

    terms: list[str]
    imputations: int
    estimate: Any
    std_error: Any
    df: Any
    """Barnard and Rubin's (1999) degrees of freedom."""
    low: Any
    high: Any
    """The ends of the confidence interval."""
    p_value: Any
    """Two-sided, against zero."""
    within: Any
    between: Any
    """The mean of the imputations' variances, and the variance of their estimates."""
    riv: Any
    """The relative increase in variance that is due to the gaps."""
    fmi: Any
    """The fraction of missing information."""

    def to_pandas(self) -> Any:
        """A frame with one row for each term."""
        import pandas as pd

        return pd.DataFrame(self._columns(), index=pd.Index(self.terms, name="term"))

    def __str__(self) -> str:
        shown = {n: c for n, c in self._columns().items() if n not in ("within", "between", "riv")}
        width = max(map(len, self.terms))
        lines = [" " * width + "".join(f"{name:>11}" for name in shown)]
        for i, term in enumerate(self.terms):
            lines.append(f"{term:<{width}}" + "".join(f"{c[i]:>11.4g}" for c in shown.values()))
        return "\n".join(lines)

    def _columns(self) -> dict[str, np.ndarray]:
        return {f.name: np.atleast_1d(getattr(self, f.name)) for f in fields(self)[2:]}


def pool(
    estimates: Iterable[Any],
    variances: Iterable[Any] | None = None,
    *,
    df: float | None = None,
    confidence: float = 0.95,
) -> Pooled:
    """Combine the same analysis of each imputation, by Rubin's rules (Rubin, 1987).

    Give fitted statsmodels results, or estimates with their `variances` (squared standard errors):
    for each imputation a number, an array or a pandas Series. `df` is the degrees of freedom that
    the analysis would have on complete data. Default: the results' own, or else infinite.
    """
    from scipy import special

    estimates = _rows(estimates)
    if len(estimates) < 2:
        raise InputError(f"Pooling needs results of 2 or more imputations, not {len(estimates)}.")
    if variances is None:
        if not all(hasattr(result, "params") and hasattr(result, "bse") for result in estimates):
            raise InputError("Give fitted statsmodels results, or estimates and their variances.")
        df = min(getattr(r, "df_resid", np.inf) for r in estimates) if df is None else df
        estimates, variances = [r.params for r in estimates], [r.bse**2 for r in estimates]
    if not 0 < confidence < 1:
        raise InputError(f"`confidence` must lie between 0 and 1, such as 0.95, not {confidence}.")
    if df is not None and not df > 0:
        raise InputError(f"`df` must be above 0, not {df}.")
    terms, points, squared_errors = _aligned(estimates, _rows(variances))

    m, within, between = len(points), squared_errors.mean(axis=0), points.var(axis=0, ddof=1)
    estimate, added = points.mean(axis=0), (1 + 1 / m) * between
    total = within + added
    with np.errstate(divide="ignore", invalid="ignore"):
        share = np.where(added > 0, added / total, 0.0)
        inverse_df = share**2 / (m - 1)
        if df is not None and np.isfinite(df):
            inverse_df = inverse_df + (df + 3) / ((df + 1) * df * (1 - share))
        degrees, std_error = 1 / inverse_df, np.sqrt(total)
        quantile = np.where(degrees > 0, special.stdtrit(degrees, (1 + confidence) / 2), np.inf)
        columns = (
            estimate,
            std_error,
            degrees,
            estimate - quantile * std_error,
            estimate + quantile * std_error,
            2 * special.stdtr(degrees, -np.abs(estimate / std_error)),
            within,
            between,
            share / (1 - share),
            share + (1 - share) * 2 / (degrees + 3),
        )
    return Pooled(terms, m, *(float(c) if points.ndim == 1 else c for c in columns))


def _rows(items: Any) -> list[Any]:
    """One item for each imputation. Iterating over a frame would give its column names."""
    return [row for _, row in items.iterrows()] if hasattr(items, "iterrows") else list(items)


def _aligned(
    estimates: Sequence[Any], variances: Sequence[Any]
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The terms' names, and both as arrays with one row for each imputation."""
    parts = [*estimates, *variances]
    labels = [list(part.keys()) for part in parts if hasattr(part, "keys")]
    if any(set(terms) != set(labels[0]) for terms in labels):
        unshared = set().union(*labels) - set(labels[0]).intersection(*labels)
        raise InputError(
            f"Only some imputations have the terms {sorted(map(str, unshared))}. "
            "Fit the same model to each."
        )
    parts = [[part[n] for n in labels[0]] if hasattr(part, "keys") else part for part in parts]
    if (
        len(estimates) != len(variances)
        or len({np.shape(part) for part in parts}) > 1
        or np.ndim(parts[0]) > 1
    ):
        raise InputError(
            "Each imputation needs a number or a flat list of estimates, and one variance for each "
            "estimate. From a covariance matrix, take the diagonal."
        )
    points, squared = np.array(parts, float).reshape(2, len(estimates), *np.shape(parts[0]))
    if not (np.isfinite(points).all() and np.isfinite(squared).all() and (squared >= 0).all()):
        raise InputError(
            "Estimates must be finite, and variances finite and not negative. "
            "Check each imputation's fit."
        )
    names = labels[0] if labels else range(points[0].size) if points.ndim > 1 else ["estimate"]
    return list(map(str, names)), points, squared

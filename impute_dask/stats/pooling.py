"""Rubin's rules: one estimate and one interval from the analyses of several imputations."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from impute_dask.errors import InputError, quoted_list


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

    estimates = _rows(estimates, () if variances is not None else ("params", "bse"))
    if variances is None:
        df = min(map(_complete_df, estimates)) if df is None else df
        variances = [_by_term(result, result.bse**2) for result in estimates]
        estimates = [_by_term(result, result.params) for result in estimates]
    if not 0 < confidence < 1:
        raise InputError(f"`confidence` must lie between 0 and 1, such as 0.95, not {confidence}.")
    if df is not None and not df > 0:
        raise InputError(f"`df` must be above 0, not {df}.")
    terms, points, squared_errors = _aligned(estimates, _items(variances))

    m, within, between = len(points), squared_errors.mean(axis=0), points.var(axis=0, ddof=1)
    estimate, added = points.mean(axis=0), (1 + 1 / m) * between
    total = within + added
    with np.errstate(divide="ignore", invalid="ignore"):
        share = np.where(added > 0, added / total, 0.0)
        degrees, std_error = _small_sample_df(share**2 / (m - 1), share, df), np.sqrt(total)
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


class PooledTest(NamedTuple):
    statistic: float
    df_terms: int
    df: float
    """The statistic follows the F distribution with these two degrees of freedom."""
    p_value: float
    riv: float


def pool_test(results: Iterable[Any], terms: str | Sequence[str]) -> PooledTest:
    """Test whether several coefficients are all zero: the Wald test D1 (Li et al., 1991).

    `terms` are their names, or the name of a categorical in the formula for all its levels.
    """
    from scipy import special

    fits = _rows(results, ("params", "cov_params"))
    estimates = [_by_term(fit, fit.params) for fit in fits]
    known = _aligned(estimates, [dict.fromkeys(e, 0) for e in estimates])[0]
    chosen: list[str] = []
    for term in [terms] if isinstance(terms, str) else terms:
        pattern = rf"([^\[:]+: )?({re.escape(term)}|C\({re.escape(term)}\))(\[[^\]]*\])?"
        if not (found := [name for name in known if re.fullmatch(pattern, name)]):
            raise InputError(f"The fits have no term {term!r}. They have {quoted_list(known)}.")
        chosen += [name for name in found if name not in chosen]
    if not chosen:
        raise InputError(f"Name the terms to test, among {quoted_list(known)}.")
    positions = [[list(estimate).index(name) for name in chosen] for estimate in estimates]
    points = np.array([[estimate[name] for name in chosen] for estimate in estimates])
    covariances = (np.asarray(fit.cov_params()) for fit in fits)
    within = np.mean([c[np.ix_(at, at)] for c, at in zip(covariances, positions, strict=True)], 0)

    (m, k), mean = points.shape, points.mean(axis=0)
    between = np.atleast_2d(np.cov(points, rowvar=False))
    riv = (1 + 1 / m) * np.trace(np.linalg.solve(within, between)) / k
    statistic, t = mean @ np.linalg.solve(within, mean) / (k * (1 + riv)), k * (m - 1)
    with np.errstate(divide="ignore"):
        if t > 4:
            large = 4 + (t - 4) * (1 + (1 - 2 / t) / riv) ** 2
        else:
            large = t * (1 + 1 / k) * (1 + 1 / riv) ** 2 / 2
        df = _small_sample_df(1 / large, riv / (1 + riv), min(map(_complete_df, fits)))
    p_value = special.fdtrc(k, df, statistic) if df < np.inf else special.chdtrc(k, k * statistic)
    return PooledTest(float(statistic), k, float(df), float(p_value), float(riv))


class PooledRSquared(NamedTuple):
    estimate: float
    low: float
    high: float


def pool_r_squared(
    results: Iterable[Any], *, adjusted: bool = False, confidence: float = 0.95
) -> PooledRSquared:
    """The R² of linear fits, pooled on the scale of Fisher's z (Harel, 2009)."""
    name = "rsquared_adj" if adjusted else "rsquared"
    fits = _rows(results, (name, "nobs"))
    roots = np.sqrt(np.clip([getattr(fit, name) for fit in fits], 0, 1 - 1e-15))
    z = pool(np.arctanh(roots), [1 / (fit.nobs - 3) for fit in fits], confidence=confidence)
    return PooledRSquared(*(float(np.tanh(max(v, 0)) ** 2) for v in (z.estimate, z.low, z.high)))


def _small_sample_df(inverse_df: Any, missing_share: Any, complete_df: float | None) -> Any:
    """Barnard and Rubin's (1999) correction, which stays below the complete data's."""
    if (df := complete_df) is not None and np.isfinite(df):
        inverse_df = inverse_df + (df + 3) / ((df + 1) * df * (1 - missing_share))
    return 1 / inverse_df


def _complete_df(result: Any) -> float:
    """A cluster-robust fit has those of its clusters, and a Cox model those of its events."""
    if (clustered := getattr(result, "df_resid_inference", None)) is not None:
        return float(clustered)
    if (status := getattr(getattr(result, "model", None), "status", None)) is not None:
        return float(np.sum(status) - len(result.params))
    return float(getattr(result, "df_resid", np.inf))


def _by_term(result: Any, values: Any) -> dict[str, float]:
    """A fit's values by name, in the order of its covariance matrix. A multinomial fit has a
    column of them for each outcome but the first."""
    model, array = getattr(result, "model", None), np.asarray(values)
    names = list(getattr(values, "index", getattr(model, "exog_names", None) or []))
    names = names if len(names) == len(array) else list(range(len(array)))
    if array.ndim == 2:
        outcomes = list(getattr(model, "_ynames_map", {}).values())[1:] or range(array.shape[1])
        names = [f"{outcome}: {name}" for outcome in outcomes for name in names]
    return dict(zip(map(str, names), array.ravel("F").tolist(), strict=True))


def _items(items: Any) -> list[Any]:
    """One item for each imputation. Iterating over a frame would give its column names."""
    return [row for _, row in items.iterrows()] if hasattr(items, "iterrows") else list(items)


def _rows(items: Any, attributes: Sequence[str]) -> list[Any]:
    """The imputations' results, each of which must have these attributes."""
    if len(rows := _items(items)) < 2:
        raise InputError(f"Pooling needs results of 2 or more imputations, not {len(rows)}.")
    if not all(hasattr(row, name) for row in rows for name in attributes):
        raise InputError(
            f"Give fitted statsmodels results with {quoted_list(attributes)}, or give `pool` "
            "estimates and their variances."
        )
    return rows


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

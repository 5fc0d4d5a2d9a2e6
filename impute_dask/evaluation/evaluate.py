"""Takes a sample, hides cells in it, lets each candidate fill them, and ranks the candidates."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, TypedDict

import numpy as np
import pyarrow as pa

from impute_dask.drawing import charts, page
from impute_dask.drawing.charts import BLUE
from impute_dask.drawing.text import Grid, number
from impute_dask.engine import EngineOptions
from impute_dask.errors import InputError
from impute_dask.evaluation.sample import hide_cells, predictors_of, take_sample
from impute_dask.frames import impute
from impute_dask.frames.source import name_of, open_input
from impute_dask.methods.protocol.modelled import Composed
from impute_dask.models.features import Feature, Features
from impute_dask.models.validation import error
from impute_dask.pipeline.fit.view import DatasetView
from impute_dask.pipeline.job import MethodSpec, RecipeLike
from impute_dask.progress import ProgressCallback
from impute_dask.recipe import ColumnRule, Recipe
from impute_dask.recipe.validation import check
from impute_dask.stats.summary import Counts, Summary
from impute_dask.table import numbers
from impute_dask.table.arrays import codes, contiguous, decoded, is_present, set_null, working
from impute_dask.table.batch import Kind

_DEFAULT_METHODS = ("mean", "mice", "knn", "auto")
_MAX_CLASSES = 20
"""A target with no more distinct values is classified, even if it is a number. A rule of thumb."""


@dataclass(frozen=True)
class EvaluationSettings:
    methods: Sequence[str | Mapping[str, Any]] = ()
    """Names, `NAME:OPTION=VALUE,...` texts, or steps as dictionaries."""
    recipes: Sequence[RecipeLike] = ()
    target: str | None = None
    hide: Literal["gaps", "random", "patterns"] = "gaps"
    share: float = 0.1
    rows: int = 20_000
    downstream: Literal["boost", "vote"] = "boost"
    seed: int = 0


@dataclass(frozen=True, repr=False)
class Evaluation:
    rows: int
    hidden: int
    ranking: list[dict[str, Any]]
    """Each candidate's mean scores over the `ranked_on` columns and its time, best first."""
    ranked_on: list[str]
    """The columns that have gaps to fill, or all if none has."""
    columns: dict[str, list[dict[str, Any]]]
    """For each column, the candidates' scores, best first."""
    downstream: dict[str, Any] | None

    def document(self) -> dict[str, Any]:
        return dict(vars(self))

    def __repr__(self) -> str:
        errors = (f"{row['method']} {row['relative_error'] or 0:.3f}" for row in self.ranking)
        return f"Error against the mean or mode, on {self.hidden:,} cells: {', '.join(errors)}"

    def _repr_html_(self) -> str:
        errors = {row["method"]: row["relative_error"] or 0 for row in self.ranking}
        bars = [(method, [relative], f"{relative:.3f}") for method, relative in errors.items()]
        parts = [
            page.heading(
                "How well each method fills",
                "Relative error: 1 is no better than the mean or mode, and 0 is perfect.",
                {"rows": f"{self.rows:,}", "cells hidden and guessed": f"{self.hidden:,}"},
            ),
            page.gallery([charts.bars("Relative error", bars, {"relative error": BLUE}, least=1)]),
            page.table(*grid(self.ranking)),
            page.collapsible("By column", page.table(*by_column(self, self.columns))),
        ]
        if self.downstream:
            title = "Predicting {target!r} with {model}".format_map(self.downstream)
            scores = page.table(*grid(self.downstream["scores"]))
            parts.append(page.section(title, "Cross-validated.", scores))
        return str(page.fragment(*parts))


class Score(TypedDict):
    error: float
    """The root mean square error of a number, or the share of wrong classes."""
    relative_error: float | None
    """The error over that of the mean or mode."""
    variance_kept: float | None
    """The variance of the fills over that of the true values; for classes, Gini impurity."""
    distance: float
    """Between the two distributions: Wasserstein in standard deviations, or total variation."""
    filled: float
    """The share of the hidden cells that got a value. The others count as the mean or mode."""


def evaluate(
    source: Any, settings: EvaluationSettings, options: EngineOptions, callback: ProgressCallback
) -> Evaluation:
    if settings.hide not in ("gaps", "random", "patterns") or settings.downstream not in (
        "boost",
        "vote",
    ):
        raise InputError("`hide` is gaps, random or patterns, and `downstream` is boost or vote.")
    if not 0 < settings.share < 1 or settings.rows < 10:
        raise InputError("--share must lie between 0 and 1, and --rows must be 10 or more.")
    drafts = {name: spec.parse_recipe() for name, spec in _candidates(settings).items()}
    # The first recipe says what is missing and what each column is, for all the candidates.
    first = next(iter(drafts.values()))
    with open_input(source, first, settings.seed, options, callback) as view:
        for recipe, errors in drafts.values():
            check(recipe, view.source.layout.types, view.source.layout.keys, errors)
            errors.raise_any()
        recipes = {name: _for_sample(recipe, view) for name, (recipe, _) in drafts.items()}
        truth, index = take_sample(view, list(recipes.values()), settings.rows)

    model = view.bound_model.model
    scored = [
        name
        for name in truth.column_names
        if name in model.summaries and name not in (*model.unsafe, *(index.keys if index else ()))
        if len(truth[name].drop_null().unique()) > 1
    ]
    if not scored:
        raise InputError(f"No column of {name_of(source)} could be filled and scored.")
    observed = np.stack([numbers.is_finite(contiguous(truth[name])) for name in scored])
    rng = np.random.default_rng(abs(settings.seed))
    own, masks = hide_cells(truth, index, observed, settings.hide, settings.share, rng)
    is_usable = masks.any(axis=1) & (observed & ~masks).any(axis=1)
    hidden = {scored[j]: own[j] for j in np.flatnonzero(is_usable & own.any(axis=1))}
    if not hidden:
        raise InputError(
            f"Too few cells of {name_of(source)} are observed to hide any. Raise --share."
        )
    nulled = {
        scored[j]: set_null(contiguous(truth[scored[j]]), masks[j])
        for j in np.flatnonzero(is_usable)
    }
    masked = pa.table({name: nulled.get(name, truth[name]) for name in truth.column_names})

    columns: dict[str, list[dict[str, Any]]] = {name: [] for name in hidden}
    ranking, ranked_on = [], [n for n in hidden if model.summaries[n].missing] or list(hidden)
    for done, (name, recipe) in enumerate(recipes.items()):
        callback.progress("Evaluating", done, len(recipes))
        started = time.perf_counter()
        # Applied as a saved model, so that the rows stay in step with the truth.
        fitted = impute.fit(masked, MethodSpec(recipe=recipe, seed=settings.seed))
        filled = impute.apply(fitted, masked)
        seconds = time.perf_counter() - started
        for column, mask in hidden.items():
            fills = (filled if column in filled.column_names else masked)[column]
            actual, fills = (working(contiguous(c).filter(mask)) for c in (truth[column], fills))
            scores = score(actual, fills, nulled[column], model.columns[column].is_numeric)
            columns[column].append({"method": name, **scores})
        means = _means([columns[n][-1] for n in ranked_on])
        ranking.append({"method": name, **means, "seconds": seconds})

    downstream = None
    if (target := first[0].target) is not None:
        has_gaps = not observed.all()
        downstream = {
            "target": target,
            "model": settings.downstream,
            "gaps": "real" if has_gaps else "hidden",
            "scores": _downstream(truth if has_gaps else masked, view, target, recipes, settings),
        }
    return Evaluation(
        len(truth),
        int(sum(mask.sum() for mask in hidden.values())),
        sorted(ranking, key=lambda row: row["relative_error"] or 0),
        ranked_on,
        {name: sorted(rows, key=lambda row: row["error"]) for name, rows in columns.items()},
        downstream,
    )


def score(truth: pa.Array, fills: pa.Array, visible: pa.Array, is_numeric: bool) -> Score:
    """Score the fills of one column's hidden cells. `visible` is the column as methods saw it."""
    if is_numeric:
        actual, guesses = numbers.floats(truth), numbers.floats(fills)
        known = numbers.floats(visible)[numbers.is_finite(visible)]
        guesses[~np.isfinite(guesses)] = center = known.mean()
        spreads = guesses.var(), actual.var()
        scale = np.append(known, actual).std() or 1
        distance = np.abs(np.sort(guesses) - np.sort(actual)).mean() / scale
    else:
        counts = Counts.of(visible)
        present = [counts.values, decoded(truth), decoded(fills).drop_null()]
        levels, center = pa.concat_arrays(present).unique(), counts.counts.argmax()
        actual, guesses = codes(truth, levels), codes(fills, levels)
        guesses = np.where(guesses < 0, center, guesses)
        shares = [np.bincount(c, minlength=len(levels)) / len(c) for c in (guesses, actual)]
        spreads = 1 - shares[0] @ shares[0], 1 - shares[1] @ shares[1]
        distance = np.abs(shares[0] - shares[1]).sum() / 2
    absolute, baseline = (error(guess, actual, not is_numeric) for guess in (guesses, center))
    return {
        "error": absolute,
        "relative_error": absolute / baseline if baseline > 0 else None,
        "variance_kept": float(spreads[0] / spreads[1]) if spreads[1] > 0 else None,
        "distance": float(distance),
        "filled": 1 - fills.null_count / len(fills),
    }


def by_column(evaluation: Evaluation, names: Iterable[str]) -> Grid:
    ranked = ((name, i, row) for name in names for i, row in enumerate(evaluation.columns[name]))
    return grid([{"column": "" if i else name} | row for name, i, row in ranked])


def grid(rows: list[dict[str, Any]]) -> Grid:
    """Rows of scores. The share that was filled shows only if some fill is lacking."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    if all(row.get("filled") == 1 for row in rows):
        names.remove("filled")
    headings = [name.replace("_", " ") for name in names]
    cells = [[_format(name, row.get(name)) for name in names] for row in rows]
    return Grid(headings, cells, [h for h in headings if h not in ("column", "method", "note")])


def _candidates(settings: EvaluationSettings) -> dict[str, MethodSpec]:
    specs = {}
    for i, recipe in enumerate(settings.recipes, 1):
        name = f"recipe {i}" if isinstance(recipe, Mapping | Recipe) else str(recipe)
        specs[name] = MethodSpec(recipe=recipe, target=settings.target)
    for method in settings.methods or (() if specs else _DEFAULT_METHODS):
        if isinstance(method, Mapping):
            options = ",".join(f"{k}={v}" for k, v in method.items() if k != "method")
            name = f"{method.get('method')}:{options}".rstrip(":")
            specs[name] = MethodSpec(recipe={"steps": [method]}, target=settings.target)
        else:
            specs[method] = MethodSpec(method, target=settings.target)
    return specs


def _means(scores: list[dict[str, Any]]) -> dict[str, float | None]:
    means = {}
    for name in ("relative_error", "variance_kept", "distance", "filled"):
        values = [row[name] for row in scores if row[name] is not None]
        means[name] = float(np.mean(values)) if values else None
    return means


def _downstream(
    table: pa.Table,
    view: DatasetView,
    target: str,
    recipes: Mapping[str, Recipe],
    settings: EvaluationSettings,
) -> list[dict[str, Any]]:
    from impute_dask.evaluation.downstream import compare

    def feature(name: str) -> Feature:
        column, cells = view.columns[name], contiguous(table[name])
        summary = Summary.of(cells)
        if name == target and summary.levels and len(summary.levels.counts) <= _MAX_CLASSES:
            column = replace(column, kind=Kind.CATEGORY)
        return Feature.of(column, True, summary, cells)

    def treat(recipe: Recipe, train: pa.Table, test: pa.Table) -> tuple[pa.Table, pa.Table]:
        model, filled = impute.fit_and_fill(train, MethodSpec(recipe=recipe, seed=settings.seed))
        return filled, impute.apply(model, test.drop_columns(target))

    if not is_present(contiguous(table[target])).any():
        raise InputError(f"The target {target!r} has no value. Leave --target out.")
    names = [
        name for name in predictors_of(view) if numbers.is_finite(contiguous(table[name])).any()
    ]
    treatments = {name: partial(treat, recipe) for name, recipe in recipes.items()}
    features = Features([feature(name) for name in names])
    label = feature(target)
    return compare(table, features, label, treatments, settings.downstream, abs(settings.seed))


def _for_sample(recipe: Recipe, view: DatasetView) -> Recipe:
    """In a sample, partition keys are plain columns, and the kinds must stay those of the whole."""
    rules = dict(recipe.columns)
    for name in view.source.layout.keys:
        rules[name] = recipe.rule(name).model_copy(update={"fill": False})
    for name, column in view.columns.items():
        if column.kind in (Kind.CATEGORY, Kind.TEXT) and name in view.bound_model.model.summaries:
            rule = rules.get(name, ColumnRule())
            rules[name] = rule.model_copy(update={"kind": str(column.kind)})
    # Draws would otherwise learn from the label, and carry it into the downstream model.
    steps = [
        step.model_copy(update={"predictors": predictors_of(view)})
        if isinstance(step, Composed) and step.is_random() and step.predictors is None
        else step
        for step in recipe.steps
    ]
    return recipe.model_copy(update={"columns": rules, "steps": steps})


def _format(name: str, value: Any) -> Any:
    if not isinstance(value, float):
        return value
    return number(value) if name in ("error", "rmse") else f"{value:.3f}"

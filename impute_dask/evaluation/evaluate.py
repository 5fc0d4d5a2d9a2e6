"""Takes a sample, hides cells in it, lets each candidate fill them, and ranks the candidates.

The rows that the candidates are tried on, and their recipes as they apply to such a sample.

An evaluation as tables, and as a notebook cell.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pyarrow as pa

from impute_dask.drawing import charts, page
from impute_dask.drawing.charts import BLUE
from impute_dask.drawing.text import Grid, number
from impute_dask.engine import EngineOptions
from impute_dask.errors import InputError
from impute_dask.frames import impute
from impute_dask.frames.source import name_of, open_input
from impute_dask.models import validation
from impute_dask.models.features import Feature, Features
from impute_dask.models.validation import score
from impute_dask.pipeline.fit import kinds
from impute_dask.pipeline.fit.view import DatasetView
from impute_dask.pipeline.job import MethodSpec, RecipeLike
from impute_dask.progress import ProgressCallback
from impute_dask.recipe import ColumnRule, Recipe
from impute_dask.recipe.validation import check
from impute_dask.stats.summary import Summary
from impute_dask.table import numbers
from impute_dask.table.arrays import contiguous, decoded, is_present, set_null, working
from impute_dask.table.batch import Batch, Kind

USUAL_METHODS = ("mean", "mice", "knn", "auto")
_MAX_CLASSES = 20


@dataclass(frozen=True)
class EvaluationSettings:
    methods: Sequence[str | Mapping[str, Any]] = ()
    """Names, `NAME:OPTION=VALUE,...` texts, or steps as dictionaries."""
    recipes: Sequence[RecipeLike] = ()
    target: str | None = None
    hide: Literal["random", "patterns"] = "random"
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
        return cell(self)


def evaluate(
    source: Any, trial: EvaluationSettings, options: EngineOptions, callback: ProgressCallback
) -> Evaluation:
    if trial.hide not in ("random", "patterns") or trial.downstream not in ("boost", "vote"):
        raise InputError("`hide` is random or patterns, and `downstream` is boost or vote.")
    if not 0 < trial.share < 1 or trial.rows < 10:
        raise InputError("--share must lie between 0 and 1, and --rows must be 10 or more.")
    drafts = {name: choice.draft() for name, choice in _candidates(trial).items()}
    # The first recipe says what is missing and what each column is, for all the candidates.
    first = next(iter(drafts.values()))
    with open_input(source, first, trial.seed, options, callback) as view:
        for recipe, errors in drafts.values():
            check(recipe, view.source.layout.types, view.source.layout.keys, errors)
            errors.raise_any()
        recipes = {name: for_sample(recipe, view) for name, (recipe, _) in drafts.items()}
        truth = sample(view, list(recipes.values()), trial.rows)

    model = view.bound_model.model
    scored = [
        name
        for name in truth.column_names
        if name not in model.unsafe and len(truth[name].drop_null().unique()) > 1
    ]
    if not scored:
        raise InputError(f"No column of {name_of(source)} could be filled and scored.")
    observed = np.column_stack([numbers.is_finite(contiguous(truth[name])) for name in scored])
    choose = validation.at_random if trial.hide == "random" else validation.by_patterns
    masks = choose(observed, trial.share, np.random.default_rng(abs(trial.seed)))
    hidden = {
        n: m for n, m, o in zip(scored, masks.T, observed.T, strict=True) if 0 < m.sum() < o.sum()
    }
    if not hidden:
        raise InputError(
            f"Too few cells of {name_of(source)} are observed to hide any. Raise --share."
        )
    holed = pa.table(
        {
            n: set_null(contiguous(truth[n]), hidden[n]) if n in hidden else truth[n]
            for n in truth.column_names
        }
    )

    columns: dict[str, list[dict[str, Any]]] = {name: [] for name in hidden}
    ranking, ranked_on = [], [n for n in hidden if model.summaries[n].missing] or list(hidden)
    for done, (name, recipe) in enumerate(recipes.items()):
        callback.progress("Evaluating", done, len(recipes))
        started = time.perf_counter()
        # Applied as a saved model, so that the rows stay in step with the truth.
        filled = impute.apply(impute.fit(holed, MethodSpec(recipe=recipe, seed=trial.seed)), holed)
        seconds = time.perf_counter() - started
        for column, mask in hidden.items():
            fills = (filled if column in filled.column_names else holed)[column]
            wanted, got = (working(contiguous(c).filter(mask)) for c in (truth[column], fills))
            found = score(wanted, got, contiguous(holed[column]), model.columns[column].is_numeric)
            columns[column].append({"method": name, **found})
        ranking.append(
            {"method": name, **_means([columns[n][-1] for n in ranked_on]), "seconds": seconds}
        )

    downstream = None
    if (target := first[0].target) is not None:
        has_gaps = not observed.all()
        scores = _downstream(truth if has_gaps else holed, view, target, recipes, trial)
        downstream = {
            "target": target,
            "model": trial.downstream,
            "gaps": "real" if has_gaps else "hidden",
            "scores": scores,
        }
    return Evaluation(
        len(truth),
        int(sum(mask.sum() for mask in hidden.values())),
        sorted(ranking, key=lambda row: row["relative_error"] or 0),
        ranked_on,
        {name: sorted(own, key=lambda row: row["error"]) for name, own in columns.items()},
        downstream,
    )


def _candidates(trial: EvaluationSettings) -> dict[str, MethodSpec]:
    found = {}
    for i, recipe in enumerate(trial.recipes, 1):
        name = f"recipe {i}" if isinstance(recipe, Mapping | Recipe) else str(recipe)
        found[name] = MethodSpec(recipe=recipe, target=trial.target)
    for method in trial.methods or (() if found else USUAL_METHODS):
        if isinstance(method, Mapping):
            settings = ",".join(f"{k}={v}" for k, v in method.items() if k != "method")
            name = f"{method.get('method')}:{settings}".rstrip(":")
            found[name] = MethodSpec(recipe={"steps": [method]}, target=trial.target)
        else:
            found[method] = MethodSpec(method, target=trial.target)
    return found


def _means(scores: list[dict[str, Any]]) -> dict[str, float | None]:
    means = {}
    for name in ("relative_error", "variance_kept", "distance", "filled"):
        values = [found[name] for found in scores if found[name] is not None]
        means[name] = float(np.mean(values)) if values else None
    return means


def _downstream(
    table: pa.Table,
    view: DatasetView,
    target: str,
    recipes: Mapping[str, Recipe],
    trial: EvaluationSettings,
) -> list[dict[str, Any]]:
    from impute_dask.evaluation.downstream import compare

    def feature(name: str) -> Feature:
        column, cells = view.columns[name], contiguous(table[name])
        summary = Summary.of(cells)
        if name == target and summary.levels and len(summary.levels.counts) <= _MAX_CLASSES:
            column = replace(column, kind=Kind.CATEGORY)
        return Feature.of(column, True, summary, cells)

    def treat(recipe: Recipe, train: pa.Table, test: pa.Table) -> tuple[pa.Table, pa.Table]:
        model, filled = impute.fit_and_fill(train, MethodSpec(recipe=recipe, seed=trial.seed))
        return filled, impute.apply(model, test.drop_columns(target))

    if not is_present(contiguous(table[target])).any():
        raise InputError(f"The target {target!r} has no value. Leave --target out.")
    names = [name for name in predictors(view) if numbers.is_finite(contiguous(table[name])).any()]
    treatments = {name: partial(treat, recipe) for name, recipe in recipes.items()}
    features = Features([feature(name) for name in names])
    return compare(table, features, feature(target), treatments, trial.downstream, abs(trial.seed))


MAX_CELLS = 100_000_000


def for_sample(recipe: Recipe, view: DatasetView) -> Recipe:
    """In a sample, partition keys are plain columns, and the kinds must stay those of the whole."""
    rules = dict(recipe.columns)
    for name in view.source.layout.keys:
        rules[name] = recipe.rule(name).model_copy(update={"fill": False})
    for name, column in view.columns.items():
        if column.kind in (Kind.CATEGORY, Kind.TEXT) and name in view.bound_model.model.summaries:
            rules[name] = rules.get(name, ColumnRule()).model_copy(
                update={"kind": str(column.kind)}
            )
    # Draws would otherwise learn from the label, and carry it into the downstream model.
    steps = [
        step.model_copy(update={"predictors": predictors(view)})
        if getattr(step, "draw", False) and getattr(step, "predictors", ()) is None
        else step
        for step in recipe.steps
    ]
    return recipe.model_copy(update={"columns": rules, "steps": steps})


def predictors(view: DatasetView) -> list[str]:
    recipe = view.bound_model.model.recipe
    return [name for name, column in view.columns.items() if kinds.is_predictor(column, recipe)]


def sample(view: DatasetView, recipes: Sequence[Recipe], rows: int) -> pa.Table:
    wanted = set(view.bound_model.model.summaries).union(
        *(recipe.mentioned() for recipe in recipes)
    )
    names = [name for name in view.columns if name in wanted]
    if min(rows, view.rows) * len(names) > MAX_CELLS:
        raise InputError(
            f"`evaluate` holds its sample in memory, and takes {MAX_CELLS:,} cells at most. "
            f"Lower --rows to {MAX_CELLS // len(names):,}."
        )
    if any(step.is_series for recipe in recipes for step in recipe.steps):
        # A series needs its rows next to each other, so these are the first ones.
        view = view.only(partial(_is_among_first, rows), [])
    batch = view.sample(rows, names)
    return pa.table({name: decoded(batch[name]) for name in names})


def _is_among_first(rows: int, batch: Batch) -> np.ndarray:
    return batch.ordinals < rows


if TYPE_CHECKING:
    pass


def cell(found: "Evaluation") -> str:
    errors = {row["method"]: row["relative_error"] or 0 for row in found.ranking}
    bars = [(method, [error], f"{error:.3f}") for method, error in errors.items()]
    parts = [
        page.heading(
            "How well each method fills",
            "Relative error: 1 is no better than the mean or mode, and 0 is perfect.",
            {"rows": f"{found.rows:,}", "cells hidden and guessed": f"{found.hidden:,}"},
        ),
        page.gallery([charts.bars("Relative error", bars, {"relative error": BLUE}, least=1)]),
        page.table(*grid(found.ranking)),
        page.folded("By column", page.table(*by_column(found, found.columns))),
    ]
    if about := found.downstream:
        title = f"Predicting {about['target']!r} with {about['model']}"
        parts.append(page.section(title, "Cross-validated.", page.table(*grid(about["scores"]))))
    return str(page.fragment(*parts))


def by_column(found: "Evaluation", names: Iterable[str]) -> Grid:
    ranked = ((name, found.columns[name]) for name in names)
    return grid(
        [{"column": "" if i else n} | row for n, own in ranked for i, row in enumerate(own)]
    )


def grid(rows: list[dict[str, Any]]) -> Grid:
    """Rows of scores. The share that was filled shows only if some fill is lacking."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    if all(row.get("filled") == 1 for row in rows):
        names.remove("filled")
    headings = [name.replace("_", " ") for name in names]
    cells = [[_spell(name, row.get(name)) for name in names] for row in rows]
    return Grid(headings, cells, [h for h in headings if h not in ("column", "method", "note")])


def _spell(name: str, value: Any) -> Any:
    if not isinstance(value, float):
        return value
    return number(value) if name in ("error", "rmse") else f"{value:.3f}"

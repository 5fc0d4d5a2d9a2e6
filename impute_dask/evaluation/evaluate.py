"""Takes a sample, hides cells in it, lets each candidate fill them, and ranks the candidates."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from impute_dask.engine import EngineOptions
from impute_dask.errors import InputError
from impute_dask.evaluation import hiding, page, sampling
from impute_dask.evaluation.scores import score
from impute_dask.frames import impute
from impute_dask.frames.looking import look, name_of
from impute_dask.learning.features import Feature, Features
from impute_dask.pipeline.fitting.view import View
from impute_dask.pipeline.job import Choice, RecipeLike
from impute_dask.pipeline.watcher import Watcher
from impute_dask.recipe import Recipe
from impute_dask.recipe.checking import check
from impute_dask.statistics.summary import Summary
from impute_dask.table import numbers
from impute_dask.table.arrays import blank, is_present, whole, working
from impute_dask.table.column import Kind

USUAL_METHODS = ("mean", "mice", "knn", "auto")
_MOST_CLASSES = 20


@dataclass(frozen=True)
class Trial:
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
        return page.cell(self)


def evaluate(source: Any, trial: Trial, options: EngineOptions, watcher: Watcher) -> Evaluation:
    if trial.hide not in ("random", "patterns") or trial.downstream not in ("boost", "vote"):
        raise InputError("`hide` is random or patterns, and `downstream` is boost or vote.")
    if not 0 < trial.share < 1 or trial.rows < 10:
        raise InputError("--share must lie between 0 and 1, and --rows must be 10 or more.")
    drafts = {name: choice.draft() for name, choice in _candidates(trial).items()}
    # The first recipe says what is missing and what each column is, for all the candidates.
    first = next(iter(drafts.values()))
    with look(source, first, trial.seed, options, watcher) as view:
        for recipe, mistakes in drafts.values():
            check(recipe, view.source.layout.types, view.source.layout.keys, mistakes)
            mistakes.raise_any()
        recipes = {name: sampling.for_sample(recipe, view) for name, (recipe, _) in drafts.items()}
        truth = sampling.sample(view, list(recipes.values()), trial.rows)

    model = view.program.model
    scored = [
        name
        for name in truth.column_names
        if name not in model.unsafe and len(truth[name].drop_null().unique()) > 1
    ]
    if not scored:
        raise InputError(f"No column of {name_of(source)} could be filled and scored.")
    observed = np.column_stack([numbers.is_finite(whole(truth[name])) for name in scored])
    choose = hiding.at_random if trial.hide == "random" else hiding.by_patterns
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
            n: blank(whole(truth[n]), hidden[n]) if n in hidden else truth[n]
            for n in truth.column_names
        }
    )

    columns: dict[str, list[dict[str, Any]]] = {name: [] for name in hidden}
    ranking, ranked_on = [], [n for n in hidden if model.summaries[n].missing] or list(hidden)
    for done, (name, recipe) in enumerate(recipes.items()):
        watcher.progress("Evaluating", done, len(recipes))
        started = time.perf_counter()
        # Applied as a saved model, so that the rows stay in step with the truth.
        filled = impute.apply(impute.fit(holed, Choice(recipe=recipe, seed=trial.seed)), holed)
        seconds = time.perf_counter() - started
        for column, mask in hidden.items():
            fills = (filled if column in filled.column_names else holed)[column]
            wanted, got = (working(whole(c).filter(mask)) for c in (truth[column], fills))
            found = score(wanted, got, whole(holed[column]), model.columns[column].is_numeric)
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


def _candidates(trial: Trial) -> dict[str, Choice]:
    found = {}
    for i, recipe in enumerate(trial.recipes, 1):
        name = f"recipe {i}" if isinstance(recipe, Mapping | Recipe) else str(recipe)
        found[name] = Choice(recipe=recipe, target=trial.target)
    for method in trial.methods or (() if found else USUAL_METHODS):
        if isinstance(method, Mapping):
            settings = ",".join(f"{k}={v}" for k, v in method.items() if k != "method")
            name = f"{method.get('method')}:{settings}".rstrip(":")
            found[name] = Choice(recipe={"steps": [method]}, target=trial.target)
        else:
            found[method] = Choice(method, target=trial.target)
    return found


def _means(scores: list[dict[str, Any]]) -> dict[str, float | None]:
    means = {}
    for name in ("relative_error", "variance_kept", "distance", "filled"):
        values = [found[name] for found in scores if found[name] is not None]
        means[name] = float(np.mean(values)) if values else None
    return means


def _downstream(
    table: pa.Table, view: View, target: str, recipes: Mapping[str, Recipe], trial: Trial
) -> list[dict[str, Any]]:
    from impute_dask.evaluation.downstream import compare

    def feature(name: str) -> Feature:
        column, cells = view.columns[name], whole(table[name])
        summary = Summary.of(cells)
        if name == target and summary.levels and len(summary.levels.counts) <= _MOST_CLASSES:
            column = replace(column, kind=Kind.CATEGORY)
        return Feature.of(column, True, summary, cells)

    def treat(recipe: Recipe, train: pa.Table, test: pa.Table) -> tuple[pa.Table, pa.Table]:
        model, filled = impute.fit_and_fill(train, Choice(recipe=recipe, seed=trial.seed))
        return filled, impute.apply(model, test.drop_columns(target))

    if not is_present(whole(table[target])).any():
        raise InputError(f"The target {target!r} has no value. Leave --target out.")
    names = [
        name for name in sampling.predictors(view) if numbers.is_finite(whole(table[name])).any()
    ]
    treatments = {name: partial(treat, recipe) for name, recipe in recipes.items()}
    features = Features([feature(name) for name in names])
    return compare(table, features, feature(target), treatments, trial.downstream, abs(trial.seed))

"""Runs the passes of a profile, and saves its page and its recipe."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from impute_dask.drawing.page import OPENING
from impute_dask.engine import EngineOptions
from impute_dask.errors import InputError
from impute_dask.frames.source import name_of, open_input
from impute_dask.io.location import Location, Place, locate
from impute_dask.io.manifest import Finding
from impute_dask.models.constraints.discovery import find_constraints
from impute_dask.pipeline.fill.summary import relations
from impute_dask.pipeline.findings import findings, mistyped
from impute_dask.pipeline.fit import kinds
from impute_dask.pipeline.fit.view import DatasetView
from impute_dask.pipeline.job import MethodSpec
from impute_dask.profiling import conclusions, mechanism, page
from impute_dask.profiling.counts import GapCounts, count_gaps, count_patterns
from impute_dask.profiling.measurements import ClassSize, ColumnProfile, Measurements, TargetProfile
from impute_dask.profiling.starter import starter_recipe
from impute_dask.profiling.systematic import find_systematic_gaps
from impute_dask.progress import ProgressCallback
from impute_dask.stats.summary import FEW_LEVELS
from impute_dask.table.arrays import decoded
from impute_dask.table.batch import Kind
from impute_dask.table.literals import as_text

_SAMPLED_TEXTS = 1_000


@dataclass(frozen=True, repr=False)
class Profile(Measurements):
    given: dict[str, Any]
    """The recipe under which it was measured."""

    @cached_property
    def findings(self) -> list[Finding]:
        return conclusions.findings(self)

    @property
    def verdict(self) -> str:
        return conclusions.verdict(self, self.findings)

    @property
    def recipe(self) -> str:
        """A commented starter recipe, as YAML."""
        return starter_recipe(self, self.findings, self.given)

    def html(self) -> str:
        return page.document(self, self.findings, self.recipe)

    def document(self) -> dict[str, Any]:
        measured = {name: getattr(self, name) for name in Measurements.__dataclass_fields__}
        del measured["shared_findings"]
        return {
            "verdict": self.verdict,
            "caveat": conclusions.CAVEAT,
            "findings": self.findings,
            "worth_collecting": conclusions.worth_collecting(self),
            "missing": self.missing,
        } | measured

    def __repr__(self) -> str:
        headline = f"{self.missing:,} missing cells in {self.rows:,} rows. {self.verdict}"
        return "\n".join([headline, *(finding["message"] for finding in self.findings[:20])])

    def _repr_html_(self) -> str:
        return page.cell(self, self.findings, self.recipe)


@dataclass(frozen=True)
class Saving:
    html: Place | None = None
    recipe: Place | None = None
    overwrite: bool = False


def profile(
    source: Any,
    spec: MethodSpec,
    saving: Saving,
    options: EngineOptions,
    callback: ProgressCallback,
) -> Profile:
    html, recipe = (None if p is None else locate(p) for p in (saving.html, saving.recipe))
    if html and html == recipe:
        raise InputError("The page and the recipe need a file each. Give two paths.")
    for location in filter(None, (html, recipe)):
        _refuse_to_replace(location, saving.overwrite, location is html)
    with open_input(source, spec.parse_recipe(), spec.seed or 0, options, callback) as view:
        result = _measure(view, name_of(source))
    if html:
        html.write(result.html().encode())
    if recipe:
        recipe.write(result.recipe.encode())
    return result


def _refuse_to_replace(location: Location, overwrite: bool, is_page: bool) -> None:
    """Without `overwrite`, only an earlier page is replaced. A recipe may have been edited."""
    if location.stamp() is None:
        if location.exists():
            raise InputError(f"{location} is a folder. Give the path of a file.")
        return
    with location.open(fetch=False) as file:
        start = file.read(len(OPENING))
    if start.startswith(b"PAR1"):
        raise InputError(f"{location} is a Parquet file, and is never replaced. Give another path.")
    if not overwrite and not (is_page and start == OPENING.encode()):
        raise InputError(f"{location} exists. Add --overwrite to replace it, or give another path.")


def _measure(view: DatasetView, url: str) -> Profile:
    model = view.bound_model.model
    related = _relations(replace(view, label="Checking relations"))
    # Sentinels are no gaps, so the passes that count must see them.
    view = replace(view, bound_model=replace(view.bound_model, model=replace(model, sentinels={})))
    counts = count_gaps(replace(view, label="Counting gaps"), model.sentinels)
    shared = findings(model, set(counts.incomplete))
    advice = {finding["columns"][0]: finding["advice"] for finding in shared}
    texts, by_mistake = _sample_texts(view), dict[str, list[str]]()
    for name in view.columns:
        if mistake := mistyped(model, name, texts.get(name)):
            by_mistake.setdefault(mistake, []).append(name)
    labelled = replace(view, label="Counting patterns")
    patterns, partitions, complete_rows = count_patterns(labelled, counts)
    systematic = find_systematic_gaps(replace(view, label="Confirming systematic gaps"), counts)
    sets = mechanism.missing_together(counts)
    predictors = mechanism.gap_predictors(view, counts, sets)
    test, explained = mechanism.normal_model_checks(view, counts, predictors, sets)
    columns = {
        name: ColumnProfile(
            type=str(column.type),
            kind=str(column.kind),
            why=column.why,
            missing=counts.missing[name],
            missing_share=counts.missing[name] / (counts.cells[name] or 1),
            sentinels=counts.sentinels.get(name, []),
            predictors=predictors.get(name, []),
            never_observed=systematic.get(name),
            explained=explained.get(name),
            left_alone=model.unsafe.get(name),
            advice=advice.get(name),
        )
        for name, column in view.columns.items()
    }
    return Profile(
        input=url,
        rows=view.rows,
        files=sum(map(bool, view.source.row_index.files.to_pylist())),
        complete_rows=complete_rows,
        sample_rows=len(counts.sample),
        columns=columns,
        patterns=patterns,
        partitions=partitions,
        missing_together=sets,
        mistyped=by_mistake,
        shared_findings=shared,
        relations=related,
        little=test,
        target=_target(view, counts),
        given=model.document,
    )


def _relations(view: DatasetView) -> list[str]:
    """Those that the fills of a default run would keep."""
    model, sample = view.bound_model.model, view.cache.sample
    if not model.recipe.infer or sample is None:
        return []
    names = [
        name
        for name, column in view.columns.items()
        if name in model.summaries and kinds.may_be_related(column, model.recipe)
    ]
    filled = {name for name in names if name not in model.unsafe and model.summaries[name].missing}
    return relations(find_constraints(view, sample, names, filled)) if filled else []


def _sample_texts(view: DatasetView) -> dict[str, pa.Array]:
    """From the first rows only, since text is the most expensive to read."""
    names = [name for name, column in view.columns.items() if column.kind == Kind.TEXT]
    if not names or not view.rows:
        return {}
    sample = next(view.parts()).sample(_SAMPLED_TEXTS, names)
    return {name: decoded(sample[name]).drop_null() for name in names}


def _target(view: DatasetView, counts: GapCounts) -> TargetProfile | None:
    if (name := view.bound_model.model.recipe.target) is None:
        return None
    summary, classes = view.bound_model.model.summaries.get(name), []
    if summary and (levels := summary.levels):
        is_category, sizes = view.columns[name].kind == Kind.CATEGORY, levels.counts.tolist()
        if is_category or len(sizes) <= min(FEW_LEVELS, summary.observed / 2):
            texts = as_text(levels.values).to_pylist()
            classes = [
                ClassSize(value=texts[i], rows=sizes[i], share=sizes[i] / summary.observed)
                for i in np.argsort(-levels.counts, kind="stable")
            ]
    return {"column": name, "missing": counts.missing[name], "classes": classes}

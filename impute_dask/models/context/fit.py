"""Finds a table's context, fits it beside the row model, and keeps it where it gains.

The limits are empirical.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from impute_dask.models.context import tiles
from impute_dask.models.context.blend import Blend, Comparison, compare
from impute_dask.models.context.cycles import refined
from impute_dask.models.context.discovery import Proposal, Request, Search
from impute_dask.models.context.model import PanelModel, Trainer, Trial
from impute_dask.models.context.panel import Panel
from impute_dask.models.features import Features
from impute_dask.models.validation import HeldOut, answers_of, error
from impute_dask.stats.data import Data, default_sample_rows
from impute_dask.table.arrays import set_null
from impute_dask.table.batch import Batch, Kind
from impute_dask.table.edits import Fill
from impute_dask.table.hashing import seed_of

_MAX_FEATURES = 48
_MAX_NAMED_ENTITIES = 64
"""The trees may tell so many entities apart, if their key is a category."""
_HEAD_ROWS = 10_000
_MIN_ROWS = 20
_MIN_STRETCHES = 150
"""Of fewer separate gaps the error is too uncertain, so a small table is validated again."""
_MAX_TRIALS, _TRIAL_CELLS = 12, 120_000
_SETTLED = 0.7
"""With so small a part of a linear row model's error, context needs no strong row model."""
_LARGE_CELLS, _MOST = 1_000_000, 0.75
_MISSTATED = 1.25


class RowModel(NamedTuple):
    model: Any
    fills: Callable[[Batch], list[Fill]]
    held_out: Mapping[str, Mapping[str, Any]]


class FittedContext(NamedTuple):
    rows: Any
    panel: PanelModel
    blends: dict[str, Blend]
    held_out: dict[str, HeldOut]


def propose(
    data: Data, request: Request, may_use: Collection[str]
) -> tuple[Proposal, Features, Batch] | None:
    """From the first pass's sample. `may_use` are the columns that may be keys."""
    summaries = data.summaries(data.targets)
    by_gaps = sorted(data.targets, key=lambda name: (-summaries[name].missing, name))
    names = list(dict.fromkeys([*by_gaps, *sorted(data.predictors)]))[:_MAX_FEATURES]
    keys = list(
        dict.fromkeys([*(request.entity or []), *filter(None, [request.time]), *sorted(may_use)])
    )
    rows = default_sample_rows(len(data.columns))
    features = Features.sampled(data, rows, names)[0]
    targets = [n for n in by_gaps if summaries[n].missing] or by_gaps
    if not (targets := [name for name in targets if name in features.names]):
        return None
    columns = list(dict.fromkeys([*features.names, *keys]))
    sample = data.sample(rows, columns)
    search = Search(
        sample,
        len(sample) / data.rows,
        {n: data.columns[n] for n in keys},
        features,
        targets,
        data.seed,
    )
    if proposal := search.propose(request):
        return proposal, features, sample
    if len(sample) > data.rows / 20 or not search.has_clock:
        return None
    # Scattered rows lie too far apart to show a short memory, as the first rows do.
    head = _head(data, columns)
    search = Search(head, 1.0, {n: data.columns[n] for n in keys}, features, targets, data.seed)
    return (proposal, features, sample) if (proposal := search.propose(request)) else None


def _head(data: Data, columns: Sequence[str]) -> Batch:
    found: list[Batch] = []
    for part in data.parts():
        heads = part.map(lambda b: b.take(np.arange(min(len(b), _HEAD_ROWS)), columns), columns)
        if sum(map(len, found := [*found, *heads.values()])) >= _HEAD_ROWS:
            break
    return Batch.join(found, columns).part(slice(0, _HEAD_ROWS))


def fit_context(
    data: Data,
    request: Request,
    may_use: Collection[str],
    fit_rows: Callable[[Data, Collection[str]], RowModel],
    trees: bool,
    max_rows: int | None,
) -> FittedContext | None:
    """None if context gains nothing. `fit_rows` also gets the columns that context settles."""
    if not (proposed := propose(data, request, may_use)):
        return None
    proposal, features, scattered = proposed
    index, row_errors = proposal.index, proposal.row_errors
    features = Features(
        [
            f
            for f in features.members
            if f.name not in index.entity or _is_few(f.levels, data, f.name)
        ]
    )
    columns = list(dict.fromkeys([*data.targets, *data.predictors, *index.columns]))
    size = max_rows or tiles.tile_rows(max(len(features), len(columns) // 4))
    sample = tiles.sample_panel(index, data, columns, size, scattered)
    if np.isfinite(index.times(sample)).sum() < _MIN_ROWS:
        return None
    index = refined(index, sample, features)
    if not (targets := features.positions([n for n in data.targets if n not in index.keys])):
        return None

    def fit_once(seed: int) -> tuple[PanelModel, dict[int, Trial], dict[str, np.ndarray]]:
        panel = Panel(index, sample)
        natural = features.matrix(sample).take(panel.order, axis=1)
        trainer = Trainer(panel, features, natural, targets, seed)
        model, trials = trainer.fit(trees)
        masks = np.zeros((len(features), len(sample)), bool)
        masks[:, panel.order] = trainer.withheld
        return model, trials, dict(zip(features.names, masks, strict=True))

    trials: dict[int, list[tuple[Trial, np.ndarray]]] = {}
    fitted, gapped = [], [j for j in targets if sample[features[j].name].null_count]
    for number in range(
        int(np.clip(_TRIAL_CELLS // (len(sample) * len(features)), 1, _MAX_TRIALS))
    ):
        ((model, found, masks),) = data.spread(fit_once, [seed_of(data.seed, number)])
        arrays = {n: set_null(sample[n], masks[n]) if n in masks else sample[n] for n in columns}
        masked = Batch.of(arrays, sample.ordinals)
        errors = {
            features[j].name: error(t.estimates.values, t.truth, False, features[j].scale)
            for j, t in found.items()
        }
        settled = [n for n, e in errors.items() if e < _SETTLED * row_errors.get(n, 0)]
        if len(sample) * len(features) > _LARGE_CELLS and len(settled) >= _MOST * len(errors):
            settled = list(errors)  # with so many examples, context's own trees learn the row
        rows = fit_rows(data.of(masked, columns), settled)
        fitted.append((model, rows))
        gaps = {features[j].name: np.sort(trial.rows) for j, trial in found.items()}
        answers = answers_of(rows.fills(replace(masked, gaps=gaps)), features, len(masked))
        for j, trial in found.items():
            trials.setdefault(j, []).append((trial, answers[features[j].name][:, trial.rows]))
        if all(_is_enough([trial for trial, _ in trials.get(j, [])]) for j in gapped):
            break

    (model, rows), compared = fitted[0], dict[int, Comparison]()
    for j in model.columns:
        compared[j] = compare(
            features[j], [t for t, _ in trials[j]], np.hstack([a for _, a in trials[j]])
        )

    def is_needed(j: int) -> bool:
        """Where gaps lie together, the row model's own validation on scattered cells misleads."""
        stated = rows.held_out.get(features[j].name, {}).get("error", np.inf)
        is_misstated = (
            _are_stretches([t for t, _ in trials[j]])
            and compared[j].row_error > _MISSTATED * stated
        )
        return compared[j].gains or is_misstated

    if not any(is_needed(j) for j in compared if j in gapped or not gapped):
        return None
    kept = [j for j, c in compared.items() if is_needed(j) or np.nanmax(c.blend.weights[1:]) > 0]
    model = replace(model, columns={j: model.columns[j] for j in kept})
    blends = {features[j].name: compared[j].blend for j in kept}
    return FittedContext(
        rows.model, model, blends, {features[j].name: compared[j].held_out for j in kept}
    )


def _is_few(levels: Any, data: Data, name: str) -> bool:
    is_category = levels is not None and data.columns[name].kind == Kind.CATEGORY
    return is_category and len(levels) <= _MAX_NAMED_ENTITIES


def _are_stretches(trials: Sequence[Trial]) -> bool:
    return sum(len(trial.rows) for trial in trials) > 2 * sum(trial.stretches for trial in trials)


def _is_enough(trials: Sequence[Trial]) -> bool:
    stretches = sum(trial.stretches for trial in trials)
    return stretches >= (_MIN_STRETCHES if _are_stretches(trials) else _MIN_STRETCHES // 2)

"""Fits the context model on masked copies of a panel, and predicts a panel's gaps with it.

Every copy hides cells the way the real gaps lie. One copy validates: its hidden cells are no
example in any other. The sizes here are empirical.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from impute_dask.models.context.column import Cases, ClassModel, NumberModel, regression_design
from impute_dask.models.context.history import ALONE, Anchors
from impute_dask.models.context.inputs import Encoder, Inputs, copied
from impute_dask.models.context.panel import Panel, PanelIndex, run_bounds
from impute_dask.models.context.ridge import fit_ridges
from impute_dask.models.context.scale import Scale
from impute_dask.models.features import ByFeature, Features
from impute_dask.models.gaussian.joint import JointModel
from impute_dask.models.validation import LikeGaps
from impute_dask.table.arrays import is_present
from impute_dask.table.batch import Batch
from impute_dask.table.hashing import seed_of
from impute_dask.table.stored import stored
from impute_dask.threads import thread_map

COPIED = -1
"""In place of a kind of gap: the value is that of the entity or group."""
_TRAINING_SHARE, _VALIDATION_SHARE, _COMPLETE_SHARE = 0.15, 0.1, 0.02
_LAST_SHARE = 0.04
"""So many training rows see no later ones, as the newest rows of each night will not."""
_COPIED_CELLS = 6_000_000
_MAX_COPIES = 8
_JOINT_ROWS = 12_000
_MIN_CASES = 10
_MAX_EXCEPTIONS = 0.02
"""Of a constant, as a share of the disagreements that chance would give."""
_ROUNDS, _CLASS_ROUNDS = 200, 60


@stored("context-estimates", "values uncertainty kinds")
class Estimates:
    """For some gaps of a column, in natural units or level codes."""

    values: np.ndarray
    uncertainty: np.ndarray
    kinds: np.ndarray

    @classmethod
    def join(cls, parts: "list[Estimates]") -> "Estimates":
        arrays = zip(*((p.values, p.uncertainty, p.kinds) for p in parts), strict=True)
        return cls(*map(np.concatenate, arrays))

    def take(self, at: np.ndarray | slice) -> "Estimates":
        return Estimates(self.values[at], self.uncertainty[at], self.kinds[at])


@stored("context-model", "index encoder columns")
class PanelModel:
    index: PanelIndex
    encoder: Encoder
    columns: dict[int, NumberModel | ClassModel | None]
    """None for a column that is only copied."""

    @property
    def inputs(self) -> list[str]:
        return list(dict.fromkeys([*self.index.columns, *self.encoder.features.names]))

    def estimates(
        self, batch: Batch, is_wanted: np.ndarray
    ) -> dict[str, tuple[np.ndarray, Estimates]]:
        """For each column, the wanted rows of the batch that have a gap, and their estimates."""
        features, panel = self.encoder.features, Panel(self.index, batch)
        gaps = {}
        for j in self.columns:
            is_gap = ~is_present(batch[features[j].name]) & is_wanted
            if len(rows := np.flatnonzero(is_gap[panel.order])):
                gaps[j] = rows
        if not gaps:
            return {}
        inputs = Inputs(self.encoder, panel, features.matrix(batch).take(panel.order, axis=1))
        found = self.predict(inputs, gaps)
        return {features[j].name: (panel.order[rows], found[j]) for j, rows in gaps.items()}

    def predict(self, inputs: Inputs, gaps: ByFeature) -> dict[int, Estimates]:
        def estimate(j: int) -> Estimates:
            rows, feature = gaps[j], self.encoder.features[j]
            values = inputs.copies[j][rows] if j in inputs.copies else np.full(len(rows), np.nan)
            uncertainty = np.full(len(rows), float(feature.levels is not None))
            kinds, at = np.full(len(rows), COPIED, np.int8), np.flatnonzero(np.isnan(values))
            if column := self.columns[j]:
                guesses, errors = column.predict(inputs, j, rows[at])
                values[at], uncertainty[at] = self.encoder.scales[j].back(feature, guesses, errors)
            kinds[at] = inputs.anchors(j).kind[rows[at]]
            return Estimates(values, uncertainty, kinds)

        inputs.completed  # noqa: B018  (once, before the threads ask for it)
        return dict(zip(gaps, thread_map(estimate, gaps), strict=True))


class Trial(NamedTuple):
    """One column's validation cells."""

    rows: np.ndarray
    """In the batch."""
    truth: np.ndarray
    estimates: Estimates
    real_kinds: np.ndarray
    """How many real gaps are of each kind, from `COPIED` on."""
    stretches: int
    """How many separate gaps the cells make."""


def masking_of(panel: Panel, share: float, complete_share: float | None = None) -> LikeGaps:
    return LikeGaps(share, panel.start == panel.rows, panel.moment_codes, complete_share)


def fit_panel(
    panel: Panel,
    features: Features,
    natural: np.ndarray,
    targets: list[int],
    seed: int,
    trees: bool,
) -> tuple[PanelModel, dict[int, Trial], np.ndarray]:
    """The model, its predictions of the validation cells, and all cells hidden along with those."""
    rng, observed = np.random.default_rng(seed), natural == natural
    scales = [Scale.of(*pair) for pair in zip(features.members, natural, strict=True)]
    encoder = Encoder(features, scales, _constants(panel, features, natural), {})
    is_target = np.isin(np.arange(len(features)), targets)

    def masked(share: float, last_share: float) -> tuple[Inputs, np.ndarray, np.ndarray]:
        own, hidden = np.zeros((2, *natural.shape), bool)
        masking = masking_of(panel, share, _COMPLETE_SHARE if not observed.all() else None)
        own[is_target], hidden[is_target] = masking.draw(observed[is_target], rng)
        by_name = dict(zip(features.names, hidden, strict=True))
        copy = panel.masked(by_name, rng.random(len(panel)) < last_share)
        return Inputs(encoder, copy, np.where(hidden, np.nan, natural)), own, hidden

    def cases(j: int, inputs: Inputs, mask: np.ndarray) -> Cases:
        rows = np.flatnonzero(mask & np.isnan(inputs.values[j]))
        return Cases(inputs, rows, scales[j].forward(features[j], natural[j, rows]))

    test, scored, withheld = masked(_VALIDATION_SHARE, 0)
    copies = np.clip(_COPIED_CELLS // natural.size, 2, _MAX_COPIES)
    masks = [masked(_TRAINING_SHARE, _LAST_SHARE) for _ in range(copies)]
    train = {
        j: [cases(j, c, hidden[j] & ~scored[j]) for c, _, hidden in masks]
        for j in range(len(features))
    }
    train = {
        j: parts for j, parts in train.items() if sum(len(c.rows) for c in parts) >= _MIN_CASES
    }

    def smoother(j: int) -> np.ndarray:
        if j not in train:  # the line itself
            return np.zeros((ALONE + 1, len(test.histories[j].regressors(slice(0)))), np.float32)
        terms = np.hstack([c.inputs.histories[j].regressors(c.rows) for c in train[j]])
        return fit_ridges(regression_design(j, train[j], terms))

    encoder.smoothers.update(
        zip(encoder.numbers, thread_map(smoother, encoder.numbers), strict=True)
    )
    some = np.sort(rng.permutation(len(panel))[:_JOINT_ROWS])
    joint = JointModel.on_sample(encoder.joint_features(), test.joint_matrix(some), seed, 12, 0.005)
    encoder = replace(encoder, joint=joint)
    for inputs in (test, *(inputs for inputs, _, _ in masks)):
        inputs.encoder = encoder
        inputs.completed  # noqa: B018

    def fit_column(j: int) -> NumberModel | ClassModel | None:
        unseen, column_seed = cases(j, test, scored[j]), seed_of(seed, features[j].name)
        if j not in train:
            return None
        if features[j].levels is not None:
            return ClassModel.fit(j, train[j], unseen, _CLASS_ROUNDS, column_seed)
        rounds = _ROUNDS * trees * (not observed[j].all() or observed.all())
        return NumberModel.fit(j, train[j], unseen, rounds, column_seed)

    fitted = [j for j in targets if scored[j].any() and (j in train or j in encoder.constants)]
    columns = dict(zip(fitted, thread_map(fit_column, fitted), strict=True))
    model, gaps = (
        PanelModel(panel.index, encoder, columns),
        {j: np.flatnonzero(scored[j]) for j in fitted},
    )
    trials = {}
    for j, estimates in model.predict(test, gaps).items():
        stretches = (
            np.count_nonzero((np.diff(gaps[j]) > 1) | (np.diff(panel.start[gaps[j]]) > 0)) + 1
        )
        real = _real_kinds(panel, natural[j], encoder.constants.get(j, []))
        trials[j] = Trial(panel.order[gaps[j]], natural[j, gaps[j]], estimates, real, stretches)
    return model, trials, withheld


def _real_kinds(panel: Panel, values: np.ndarray, keys: list[int]) -> np.ndarray:
    is_known = ~np.isnan(copied(panel, values, keys))
    kinds = np.where(is_known, COPIED, Anchors.of(panel, is_known).kind)
    return np.bincount(kinds[np.isnan(values)] - COPIED, minlength=ALONE + 1 - COPIED)


def _constants(panel: Panel, features: Features, natural: np.ndarray) -> dict[int, list[int]]:
    """For each feature, the keys within which nearly all its values agree, as chance would not."""
    constants: dict[int, list[int]] = {}
    parts = [[]] * (len(panel.keyed) - len(panel.index.groups)) + panel.index.groups
    for key, windows in enumerate(panel.keyed):
        order = panel.rows if windows.order is None else windows.order
        starts = windows.start[order]
        for j, values in enumerate(natural):
            if features[j].name in (*parts[key], *panel.index.keys):
                continue
            at = np.flatnonzero(~np.isnan(values[order]))
            cells, first = values[order[at]], run_bounds(starts[at])[0]
            others = np.flatnonzero(first != np.arange(len(at)))
            chance = np.mean(cells != np.random.default_rng(0).permutation(cells)) if len(at) else 0
            exceptions = np.count_nonzero(cells[others] != cells[first[others]])
            if exceptions + 0.2 < _MAX_EXCEPTIONS * chance * len(others):
                constants.setdefault(j, []).append(key)
    return constants

"""Fits the context model on masked copies of a panel, and predicts a panel's gaps with it.

Every copy hides cells the way the real gaps lie. One copy validates: its hidden cells are no
example in any other. The sizes here are empirical.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from impute_dask.models.context.column import (
    MIN_CASES,
    Cases,
    ClassModel,
    NumberModel,
    fit_smoother,
)
from impute_dask.models.context.history import ALONE, Anchors
from impute_dask.models.context.inputs import Encoder, Inputs, copied
from impute_dask.models.context.panel import Panel, PanelIndex, run_bounds
from impute_dask.models.context.scale import Scale
from impute_dask.models.features import ByFeature, Features
from impute_dask.models.gaussian.joint import JointModel
from impute_dask.models.masking import LikeGaps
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
_COPIED_CELLS, _COPIED_ROWS = 6_000_000, 480_000
_MAX_COPIES = 8
_JOINT_ROWS = 12_000
_ENOUGH_CLASS_CASES = 12_000
"""Each is an example for every candidate class."""
_ENCODER_CELLS = 2_000_000
_MAX_EXCEPTIONS = 0.02
"""Of a constant, as a share of the disagreements that chance would give."""
_ROUNDS, _CLASS_ROUNDS = 100, 40


@stored("series-estimates", "values uncertainty kinds")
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
        found = self.predict(inputs.complete(), gaps)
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


class Trainer:
    """Draws the masked copies of a panel, and fits a model on them."""

    def __init__(
        self, panel: Panel, features: Features, natural: np.ndarray, targets: list[int], seed: int
    ) -> None:
        """`natural` is `Features.matrix` in the panel's order."""
        self._panel, self._natural, self._targets, self._seed = panel, natural, targets, seed
        self._rng, self._observed = np.random.default_rng(seed), natural == natural
        scales = [Scale.of(*pair) for pair in zip(features.members, natural, strict=True)]
        self._encoder = Encoder(features, scales, _constants(panel, features, natural), {})
        self._scored, self.withheld = self._masks(_VALIDATION_SHARE)
        """The validation cells, and with them their companions."""

    def fit(self, trees: bool) -> tuple[PanelModel, dict[int, Trial]]:
        """The model, and its predictions of the validation cells."""
        features, is_complete = self._encoder.features, self._observed.all(axis=1)
        kinds: dict[int, Any] = {
            j: ClassModel if features.is_category[j] else NumberModel
            for j in self._targets
            if self._scored[j].any()
        }
        train, counts = {j: list[Any]() for j in kinds}, np.zeros(len(features), int)
        enough = np.where(features.is_category, _ENOUGH_CLASS_CASES, np.inf)
        for inputs, hidden in self._training_copies():
            cases = {j: self._cases(j, inputs, hidden[j]) for j in kinds if counts[j] < enough[j]}
            for j, part in zip(
                cases, thread_map(lambda p: kinds[p[0]].examples(*p), cases.items()), strict=True
            ):
                train[j].append(part)
                counts[j] += len(cases[j].rows)
            del inputs, cases  # one large copy at a time
        test = self._copy(self.withheld, 0).complete()

        def fit_column(j: int) -> NumberModel | ClassModel | None:
            if counts[j] < MIN_CASES:
                return None
            unseen = kinds[j].examples(j, self._cases(j, test, self._scored[j]))
            rounds = _ROUNDS * (trees and (not is_complete[j] or is_complete.all()))
            rounds = _CLASS_ROUNDS if features.is_category[j] else int(rounds)
            return kinds[j].fit(train[j], unseen, rounds, seed_of(self._seed, features[j].name))

        fitted = [j for j in kinds if counts[j] >= MIN_CASES or j in self._encoder.constants]
        columns = dict(zip(fitted, thread_map(fit_column, fitted), strict=True))
        model = PanelModel(self._panel.index, self._encoder, columns)
        gaps = {j: np.flatnonzero(self._scored[j]) for j in fitted}
        return model, {
            j: self._trial(j, gaps[j], found) for j, found in model.predict(test, gaps).items()
        }

    def _masks(self, share: float) -> tuple[np.ndarray, np.ndarray]:
        own, hidden = np.zeros((2, *self._natural.shape), bool)
        masking = masking_of(self._panel, share, None if self._observed.all() else _COMPLETE_SHARE)
        at = self._targets
        own[at], hidden[at] = masking.draw(self._observed[at], self._rng)
        return own, hidden

    def _copy(self, hidden: np.ndarray, last_share: float) -> Inputs:
        by_name = dict(zip(self._encoder.features.names, hidden, strict=True))
        panel = self._panel.masked(by_name, self._rng.random(len(self._panel)) < last_share)
        return Inputs(self._encoder, panel, np.where(hidden, np.nan, self._natural))

    def _training_copies(self) -> Iterator[tuple[Inputs, np.ndarray]]:
        """Each with its examples. The first of them also fit the encoder."""

        def draw() -> tuple[Inputs, np.ndarray]:
            hidden = self._masks(_TRAINING_SHARE)[1]
            return self._copy(hidden, _LAST_SHARE), hidden & ~self._scored

        size, observed = self._natural.size, max(self._observed[self._targets].mean(), 0.5)
        copies = min(_COPIED_CELLS / size, _COPIED_ROWS / len(self._panel)) / observed
        copies = int(np.clip(copies, 2, _MAX_COPIES))
        first = [draw() for _ in range(np.clip(_ENCODER_CELLS // size, 1, copies))]
        self._fit_encoder(first)
        copies -= len(first)
        while first:
            yield first[-1][0].complete(), first.pop()[1]
        for _ in range(copies):
            inputs, hidden = draw()
            yield inputs.complete(), hidden
            del inputs

    def _fit_encoder(self, copies: list[tuple[Inputs, np.ndarray]]) -> None:
        def smoother(j: int) -> np.ndarray:
            return fit_smoother(j, [self._cases(j, inputs, hidden[j]) for inputs, hidden in copies])

        encoder = self._encoder
        encoder.smoothers.update(
            zip(encoder.numbers, thread_map(smoother, encoder.numbers), strict=True)
        )
        values = copies[0][0].joint_matrix(
            np.sort(self._rng.permutation(len(self._panel))[:_JOINT_ROWS])
        )
        joint = JointModel.on_sample(encoder.joint_features(), values, self._seed, 12, 0.005)
        self._encoder = replace(encoder, joint=joint)
        for inputs, _ in copies:
            inputs.encoder = self._encoder

    def _cases(self, j: int, inputs: Inputs, mask: np.ndarray) -> Cases:
        rows, encoder = np.flatnonzero(mask & np.isnan(inputs.values[j])), self._encoder
        return Cases(
            inputs, rows, encoder.scales[j].forward(encoder.features[j], self._natural[j, rows])
        )

    def _trial(self, j: int, rows: np.ndarray, estimates: Estimates) -> Trial:
        panel, values = self._panel, self._natural[j]
        stretches = np.count_nonzero((np.diff(rows) > 1) | (np.diff(panel.start[rows]) > 0)) + 1
        real = _real_kinds(panel, values, self._encoder.constants.get(j, []))
        return Trial(panel.order[rows], values[rows], estimates, real, int(stretches))


def _real_kinds(panel: Panel, values: np.ndarray, keys: list[int]) -> np.ndarray:
    is_known = ~np.isnan(copied(panel, values, keys))
    kinds = np.where(is_known, COPIED, Anchors.of(panel, is_known).kind)
    return np.bincount(kinds[np.isnan(values)] - COPIED, minlength=ALONE + 1 - COPIED)


def _constants(panel: Panel, features: Features, natural: np.ndarray) -> dict[int, list[int]]:
    """For each feature, the keys within which nearly all its values agree, as chance would not."""
    constants: dict[int, list[int]] = {}
    parts = [list[str]()] * (len(panel.keyed) - len(panel.index.groups)) + panel.index.groups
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

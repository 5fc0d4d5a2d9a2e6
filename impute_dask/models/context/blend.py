"""Weighs a column's estimates from context against those of the row model, on the same cells."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from impute_dask.models.context.history import ALONE
from impute_dask.models.context.model import COPIED, Estimates, Trial
from impute_dask.models.features import Feature
from impute_dask.models.validation import Calibration, HeldOut, residuals
from impute_dask.table.edits import Fill
from impute_dask.table.stored import stored

_MIN_CELLS = 20
_MIN_Z_SCORE = 2.5
_MIN_GAIN = 0.04
"""The share of the squared error that context must remove to be worth its passes."""
_MIN_BLEND_GAIN = 0.015
"""Likewise for running both models."""
_MAX_REPEATS = 4
_COPY, _LINE, _ALONE = range(3)


def _sorts(kinds: np.ndarray) -> np.ndarray:
    return np.select([kinds == COPIED, kinds == ALONE], [_COPY, _ALONE], _LINE)


@stored("context-blend", "weights calibrations")
class Blend:
    """For three sorts of gap: copied, with other values in the entity, and with none."""

    weights: np.ndarray
    """That of context. NaN for a sort that was not validated, which is left to the row model."""
    calibrations: list[Calibration | None]

    def weight(self, estimates: Estimates) -> np.ndarray:
        return np.where(np.isnan(estimates.values), np.nan, self.weights[_sorts(estimates.kinds)])

    def describe(self, row_model: str, is_copied: bool, is_modelled: bool) -> str:
        weight = self.weights[_LINE] * is_modelled
        mixed = "context" if weight == 1 else f"{weight:.0%} context + row model"
        return "constant in related rows, or " * is_copied + (mixed if weight else row_model)

    def combine(self, feature: Feature, estimates: Estimates, by_row: np.ndarray) -> np.ndarray:
        """Guesses and their uncertainties. `by_row` has the row model's, where they count."""
        weight, sorts = self.weight(estimates), _sorts(estimates.kinds)
        own = np.array([estimates.values, estimates.uncertainty])
        if feature.levels is None:
            mixed = weight * own[0] + (1 - weight) * by_row[0]
            own[0] = np.where((weight < 1) & (mixed == mixed), mixed, own[0])
        else:  # at a weight between, the surer of the two
            own = np.where(weight * own[1] < (1 - weight) * by_row[1], by_row, own)
        for sort, calibration in enumerate(self.calibrations):
            if calibration and len(at := np.flatnonzero(sorts == sort)):
                own[1, at] = calibration.of(
                    Fill("", at, own[0, at], uncertainty=own[1, at])
                ).uncertainty
        return np.where(np.isnan(weight), by_row, own)


class Comparison(NamedTuple):
    blend: Blend
    held_out: HeldOut
    row_error: float
    """The row model's error on the same cells."""
    gains: bool


def compare(feature: Feature, trials: Sequence[Trial], by_row: np.ndarray) -> Comparison:
    """`by_row` has the row model's guesses and uncertainties for the cells of all the trials."""
    estimates, is_class = Estimates.join([t.estimates for t in trials]), feature.levels is not None
    truth = np.concatenate([t.truth for t in trials])
    by_row = np.array([np.where(np.isnan(by_row[0]), feature.center, by_row[0]), by_row[1]])
    sorts = np.where(np.isnan(estimates.values), -1, _sorts(estimates.kinds))

    def losses(guesses: np.ndarray) -> np.ndarray:
        return residuals(guesses, truth, is_class, feature.scale).astype(float) ** 2

    def combined(weights: np.ndarray) -> np.ndarray:
        return Blend(weights, []).combine(feature, estimates, by_row)

    options = np.array([0, 0.5, 1]) if is_class else np.linspace(0, 1, 11)
    totals = np.array(
        [np.bincount(sorts + 1, losses(combined(np.full(3, w))[0]), 4)[1:] for w in options]
    )
    counts = np.bincount(sorts + 1, minlength=4)[1:]
    # Little evidence moves little: an end gives way only to a gain beyond two cells' loss.
    totals[:-1] *= 1 + np.maximum(_MIN_BLEND_GAIN, 2 / np.maximum(counts, 1))
    weights = options[::-1][totals[::-1].argmin(axis=0)]
    weights[_COPY] = 1
    weights[_ALONE] = weights[_ALONE] if counts[_ALONE] >= _MIN_CELLS else np.nan
    guesses, uncertainty = combined(weights)

    like_real = _like_real(estimates.kinds, trials[0].real_kinds)
    calibrations: list[Calibration | None] = []
    for sort in range(3):
        at = like_real[sorts[like_real] == sort]
        at = at if len(at) >= _MIN_CELLS else np.flatnonzero(sorts == sort)
        cells = HeldOut(truth[at], guesses[at], uncertainty[at])
        calibrations.append(cells.calibration(feature) if len(at) else None)
    before, gains = losses(by_row[0]), losses(by_row[0]) - losses(guesses)
    # By square roots, or one outlier could hide a clear gain.
    signs = np.sqrt(before) - np.sqrt(before - gains)
    is_clear = signs.sum() > _MIN_Z_SCORE * np.sqrt(np.sum(signs**2))
    held_out = HeldOut(truth[like_real], guesses[like_real], uncertainty[like_real])
    row_error = held_out._replace(guesses=by_row[0, like_real]).score(feature)["error"]
    is_worth_it = bool(is_clear and gains.sum() > _MIN_GAIN * before.sum())
    return Comparison(Blend(weights, calibrations), held_out, row_error, is_worth_it)


def _like_real(kinds: np.ndarray, real: np.ndarray) -> np.ndarray:
    """A systematic resample of the cells, in which each kind has its share among the real gaps."""
    if real.sum() < _MIN_CELLS:
        return np.arange(len(kinds))
    hidden = np.bincount(kinds - COPIED, minlength=len(real))
    repeats = np.minimum(real / real.sum() / np.maximum(hidden, 1) * len(kinds), _MAX_REPEATS)
    edges = np.cumsum(repeats[kinds - COPIED] + 1e-9)
    return edges.searchsorted((np.arange(len(kinds)) + 0.5) / len(kinds) * edges[-1])

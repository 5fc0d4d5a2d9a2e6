"""Holdout validation: hide observed cells, predict them, and measure the error of each column.

A `Masking` chooses the cells. The sizes here are empirical.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from impute_dask.models.constraints.domain import Domain
from impute_dask.models.features import Feature, Features, known_mean
from impute_dask.models.masking import (
    AtRandom,
    Masking,
    WithCompanions,
)
from impute_dask.table.arrays import set_null
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Fill
from impute_dask.table.stored import stored

_TUNING_ROWS = 5_000
_MAX_COPIES = 25
_MAX_CALIBRATION_CELLS = 4000
_Z_90 = 1.6449
"""So many standard errors to either side hold nine tenths of a normal distribution."""
_POWERS = np.geomspace(1 / 8, 8, 49)


def residuals(guesses: Any, truth: np.ndarray, is_class: Any, scale: Any = 1.0) -> np.ndarray:
    """The error of a number in units of `scale`, or 1 for a wrong class. Arguments broadcast."""
    return np.where(is_class, guesses != truth, (guesses - truth) / scale)


def error(guesses: Any, truth: np.ndarray, is_class: bool, scale: float = 1.0) -> float:
    """The RMSE or the misclassification rate. `scale` only keeps the squares from overflowing."""
    mean_square = np.mean(residuals(guesses, truth, is_class, scale) ** 2)
    return float(mean_square if is_class else np.sqrt(mean_square) * scale)


class Scorer:
    """Sums the squared errors of a matrix's hidden cells. `columns` says where each axis counts.

    The sums end at the last column with a hidden cell, but have at least the given `length`.
    """

    def __init__(
        self, truth: np.ndarray, is_hidden: np.ndarray, columns: np.ndarray, length: int = 0
    ) -> None:
        self._shape, self._at = truth.shape, np.nonzero(is_hidden)
        self._truth, self._columns = truth[self._at], columns[self._at[0]]
        self.counts = np.bincount(self._columns, minlength=length)

    def squared_errors(self, guesses: np.ndarray) -> np.ndarray:
        errors = np.broadcast_to(guesses, self._shape)[self._at] - self._truth
        return np.bincount(self._columns, errors**2, len(self.counts))


class HiddenCells:
    """A sample of an `Embedding`'s points with cells hidden, on which to tune hyperparameters."""

    def __init__(
        self,
        points: np.ndarray,
        axis_features: np.ndarray,
        seed: int,
        masking: Masking | None = None,
    ) -> None:
        """`owners` is the feature of each axis. By default, a tenth is hidden at random."""
        rng = np.random.default_rng(seed)
        points = points.take(rng.permutation(points.shape[1])[:_TUNING_ROWS], axis=1)
        observed = ~np.isnan(points[np.unique(axis_features, return_index=True)[1]])
        is_hidden = (masking or AtRandom(0.1))(observed, rng)[axis_features]
        self.masked = np.where(is_hidden, np.nan, points)
        self._scorer = Scorer(points, is_hidden, axis_features)
        baseline = np.sqrt(self._scorer.squared_errors(known_mean(points, 1)))
        counts = np.sqrt(self._scorer.counts)
        # Padded, as a column's few hidden cells may all lie at its mean.
        self._baseline = baseline + 0.1 * counts * baseline.sum() / max(counts.sum(), 1) + 1e-300

    def loss(self, completed: np.ndarray) -> float:
        """Each column's error over that of its mean, averaged: one outlier decides little."""
        ratios = np.sqrt(self._scorer.squared_errors(completed)) / self._baseline
        return float(ratios.sum() / max(len(ratios), 1))


@stored("calibration", "is_number factor unstated ceiling")
class Calibration:
    """Scales the uncertainties that a model states to the errors that it made on hidden cells."""

    is_number: bool
    factor: float
    """Standard errors are multiplied by this, so that their 90% interval covered nine in ten hidden
    cells. Probabilities are raised to it, so that their mean was the accuracy."""
    default: float
    """The uncertainty assumed of a model that states none."""
    ceiling: float = 1.0
    """The accuracy of the classes that were stated to be certain."""

    def of(self, fill: Fill) -> Fill:
        stated = fill.uncertainty
        stated = np.full(len(fill.rows), self.default) if stated is None else stated
        if self.is_number:
            return replace(fill, uncertainty=stated * self.factor)
        return replace(fill, uncertainty=np.minimum(stated**self.factor, self.ceiling))


class HeldOut(NamedTuple):
    """Some hidden cells of one column, in natural units or level codes. NaN is no prediction."""

    truth: np.ndarray
    guesses: np.ndarray
    uncertainty: np.ndarray

    @classmethod
    def join(cls, parts: Sequence["HeldOut"]) -> "HeldOut":
        return cls._make(map(np.concatenate, zip(*parts, strict=True)))

    def in_domain(self, domain: Domain) -> "HeldOut":
        """With the predictions of a number moved into its domain, as fills are."""
        return self._replace(guesses=domain.held(self.guesses))

    def score(self, feature: Feature) -> dict[str, Any]:
        """The error, absolute and relative to that of the mean or mode."""
        guesses = np.where(np.isnan(self.guesses), feature.center, self.guesses)
        absolute = error(guesses, self.truth, feature.levels is not None, feature.scale)
        baseline = error(feature.center, self.truth, feature.levels is not None, feature.scale)
        return {
            "error": float(f"{absolute:.6g}"),
            "relative": round(absolute / baseline if baseline else 1.0, 4),
            "cells": len(self.truth),
        }

    def calibration(self, feature: Feature) -> Calibration:
        """Split conformal scaling for a number, and a power transform for class probabilities."""
        truth, guesses, stated = (part[~np.isnan(self.guesses)] for part in self)
        is_number = feature.levels is None
        unscaled = Calibration(is_number, 1.0, feature.scale if is_number else 0.5)
        stated = np.where(np.isnan(stated), unscaled.default, stated)
        if not stated.any():
            return unscaled
        if not is_number:
            # Two pseudo-counts, as accurate as stated, keep a few lucky cells from being certain.
            accuracy = (np.sum(guesses == truth) + 2 * stated.mean()) / (len(stated) + 2)
            is_sure = stated > 0.99
            ceiling = float(1 - np.sum(is_sure & (guesses != truth)) / (is_sure.sum() + 2))
            powers = np.minimum(stated[:_MAX_CALIBRATION_CELLS, None] ** _POWERS, ceiling)
            power = float(_POWERS[np.abs(powers.mean(axis=0) - accuracy).argmin()])
            return replace(unscaled, factor=power, ceiling=ceiling)
        ratios = np.abs(guesses - truth)[stated > 0] / stated[stated > 0]
        factor = np.quantile(ratios, 0.9, method="weibull") / _Z_90
        # The floor is for a column that is nearly always predicted exactly, but not always.
        return replace(unscaled, factor=float(max(factor, np.minimum(ratios, 10).mean() / 2)))


def split(sample: Batch, held: int, columns: Sequence[str], seed: int) -> tuple[Batch, Batch]:
    """The training rows, and `held` rows for validation."""
    order = np.random.default_rng(seed).permutation(len(sample))
    return sample.take(np.sort(order[held:]), columns), sample.take(order[:held], columns)


def answers_of(fills: Sequence[Fill], features: Features, rows: int) -> dict[str, np.ndarray]:
    """By column, a row of guesses and a row of their uncertainties. NaN where there is no fill."""
    answers = defaultdict[str, np.ndarray](lambda: np.full((2, rows), np.nan))
    by_name = dict(zip(features.names, features.members, strict=True))
    for fill in fills:
        values = fill.values
        if not isinstance(values, np.ndarray):
            by_name[fill.column].encode(fill.values, values := np.empty(len(fill.rows)))
        answers[fill.column][0, fill.rows] = values
        if fill.uncertainty is not None:
            answers[fill.column][1, fill.rows] = fill.uncertainty
    return answers


def probe(
    predict: Callable[[Batch], list[Fill]],
    unseen: Batch,
    targets: Features,
    columns: Sequence[str],
    max_rows: int,
    seed: int,
    masking_of: Callable[[np.ndarray, int], Masking] = WithCompanions.of,
) -> dict[str, HeldOut]:
    """Predict each target in a copy of the `unseen` rows that hides it.

    `masking_of` gives a target's masking, from the rows' real gaps and the target's position.
    """
    copies = min(len(targets), _MAX_COPIES)
    size = min(len(unseen), max_rows // max(copies, 1))
    if not size or not copies:
        return {}
    order = np.random.default_rng(seed).permutation(len(unseen))
    batch = unseen.take(np.resize(order, copies * size), columns)
    truth, is_gap = targets.matrix(batch), np.isnan(targets.matrix(unseen))
    observed, hidden, gaps = ~np.isnan(truth), np.zeros(truth.shape, bool), {}
    for j, name in enumerate(targets.names):
        copy = slice(start := j % copies * size, start + size)
        mask = masking_of(is_gap, j)(observed[:, copy], np.random.default_rng(seed))
        hidden[:, copy] |= mask
        if mask[j].any():
            gaps[name] = start + np.flatnonzero(mask[j])
    if not gaps:
        return {}
    masks = {name: mask for name, mask in zip(targets.names, hidden, strict=True) if mask.any()}
    arrays = {n: set_null(batch[n], masks[n]) if n in masks else batch[n] for n in columns}

    fills = predict(replace(Batch.of(arrays, batch.ordinals), gaps=gaps, seed=seed))
    answers = answers_of(fills, targets, len(batch))
    return {
        name: HeldOut(truth[j, gaps[name]], *answers[name][:, gaps[name]])
        for j, name in enumerate(targets.names)
        if name in gaps
    }

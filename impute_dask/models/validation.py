"""Measures a model on cells that it did not see, and scales its uncertainties to match.

Some known cells of a `Design`'s points, hidden so that settings can be compared on them.

Chooses the observed cells to hide.

How close the fills of one column's hidden cells came.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypedDict

import numpy as np
import pyarrow as pa

from impute_dask.errors import InputError
from impute_dask.models.constraints.domain import Domain
from impute_dask.models.features import Feature, Features
from impute_dask.stats.summary import Counts
from impute_dask.table import numbers
from impute_dask.table.arrays import codes, decoded, set_null
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Fill
from impute_dask.table.stored import stored

_MAX_COPIES = 25
_MAX_CELLS = 4000
_MIN_GAPS = 8
_MIN_COMPANY = 0.25
_OFTEN = 0.1
_NINETY_PERCENT = 1.6449
"""So many standard errors to either side hold nine tenths of a normal distribution."""
_POWERS = np.geomspace(1 / 8, 8, 49)


@stored("calibration", "is_number factor unstated ceiling")
class Calibration:
    is_number: bool
    factor: float
    """Standard errors are multiplied by this, so that their 90% interval held nine in ten hidden
    cells. Probabilities are raised to it, so that they averaged the share that was right."""
    unstated: float
    """What a model that states no uncertainty is taken to state."""
    ceiling: float = 1.0
    """How often a class was right when it was stated to be certain."""

    def of(self, fill: Fill) -> Fill:
        stated = fill.uncertainty
        stated = np.full(len(fill.rows), self.unstated) if stated is None else stated
        measured = (
            stated * self.factor
            if self.is_number
            else np.minimum(stated**self.factor, self.ceiling)
        )
        return replace(fill, uncertainty=measured)


class HeldOut(NamedTuple):
    """Some hidden cells of one column, in natural units or level codes. NaN is no answer."""

    truth: np.ndarray
    guesses: np.ndarray
    uncertainty: np.ndarray

    @classmethod
    def join(cls, trials: Sequence["HeldOut"]) -> "HeldOut":
        return cls._make(map(np.concatenate, zip(*trials, strict=True)))

    def as_written(self, domain: Domain) -> "HeldOut":
        """With the guesses of a number as they would be filled in."""
        return self._replace(guesses=domain.held(self.guesses))

    def score(self, feature: Feature) -> dict[str, Any]:
        """The RMSE or the share of wrong classes, also over that of the mean or mode."""

        def error(guesses: np.ndarray | float) -> float:
            if feature.levels is not None:
                return float(np.mean(guesses != self.truth))
            misses = (guesses - self.truth) / feature.scale
            return float(np.sqrt(np.mean(misses**2)) * feature.scale)

        own = error(np.where(np.isnan(self.guesses), feature.center, self.guesses))
        plain = error(feature.center)
        relative = own / plain if plain else 1.0
        return {
            "error": float(f"{own:.6g}"),
            "relative": round(relative, 4),
            "cells": len(self.truth),
        }

    def calibration(self, feature: Feature) -> Calibration:
        truth, guesses, stated = (part[~np.isnan(self.guesses)] for part in self)
        plain = Calibration(
            feature.levels is None, 1.0, feature.scale if feature.levels is None else 0.5
        )
        stated = np.where(np.isnan(stated), plain.unstated, stated)
        if not stated.any():
            return plain
        if not plain.is_number:
            # Two cells that were as right as stated keep a few lucky ones from claiming certainty.
            right = (np.sum(guesses == truth) + 2 * stated.mean()) / (len(stated) + 2)
            is_sure = stated > 0.99
            ceiling = float(1 - np.sum(is_sure & (guesses != truth)) / (is_sure.sum() + 2))
            means = np.minimum(stated[:_MAX_CELLS, None] ** _POWERS, ceiling).mean(axis=0)
            power = float(_POWERS[np.abs(means - right).argmin()])
            return replace(plain, factor=power, ceiling=ceiling)
        ratios = np.abs(guesses - truth)[stated > 0] / stated[stated > 0]
        ninety = np.quantile(ratios, 0.9, method="weibull") / _NINETY_PERCENT
        # The floor is for a column that is nearly always met exactly, but not always.
        return replace(plain, factor=float(max(ninety, np.minimum(ratios, 10).mean() / 2)))


def companion_gaps(is_gap: np.ndarray, feature: int, rows: int, seed: int) -> dict[int, np.ndarray]:
    """For each feature that goes missing together with this one, a mask of so many rows.

    A cancelled flight lacks its delay and its times at once. Hiding the delay alone would train and
    score a model on help that no real gap has, so a row also takes on the gaps of a row without it.
    `is_gap` has a row for each feature.
    """
    own = is_gap[feature]
    if not _MIN_GAPS <= own.sum() < len(own):
        return {}
    patterns = is_gap.compress(own, axis=1)
    # By rows, counting is many times as fast as along an axis.
    inside, total = (np.array([np.count_nonzero(row) for row in m]) for m in (patterns, is_gap))
    usual = (total - inside) / (len(own) - own.sum())
    chance = 4 * np.sqrt(usual * (1 - usual) / own.sum())
    is_companion = inside / own.sum() - usual > np.maximum(_MIN_COMPANY, chance)
    # Where real rows often lack the companion, they teach better: its absence may mean something.
    is_companion &= usual < _OFTEN
    is_companion[feature] = False
    copied = np.random.default_rng(seed).integers(patterns.shape[1], size=rows)
    return {int(k): patterns[k, copied] for k in np.flatnonzero(is_companion)}


def split(sample: Batch, held: int, columns: Sequence[str], seed: int) -> tuple[Batch, Batch]:
    """The rows to learn from, and so many to hold out."""
    order = np.random.default_rng(seed).permutation(len(sample))
    return sample.take(np.sort(order[held:]), columns), sample.take(order[:held], columns)


def probe(
    predict: Callable[[Batch], list[Fill]],
    unseen: Batch,
    targets: Features,
    columns: Sequence[str],
    most_rows: int,
    seed: int,
) -> dict[str, HeldOut]:
    """Ask for each target in copies of the rows that hide it, and what goes missing with it."""
    copies = min(len(targets), _MAX_COPIES)
    each = min(len(unseen), most_rows // max(copies, 1))
    if not each or not copies:
        return {}
    order = np.random.default_rng(seed).permutation(len(unseen))
    whole = unseen.take(np.resize(order, copies * each), columns)
    arrays, gaps, truths = {name: whole[name] for name in columns}, {}, targets.matrix(whole)
    is_gap, hidden = np.isnan(targets.matrix(unseen)), np.zeros(truths.shape, bool)
    for j, name in enumerate(targets.names):
        rows = np.flatnonzero((np.arange(len(whole)) // each == j % copies) & ~np.isnan(truths[j]))
        if len(rows):
            gaps[name], hidden[j, rows] = rows, True
            for k, mask in companion_gaps(is_gap, j, len(rows), seed).items():
                hidden[k, rows] |= mask
    if not gaps:
        return {}
    arrays |= {
        n: set_null(whole[n], m) for n, m in zip(targets.names, hidden, strict=True) if m.any()
    }

    answers = {name: np.full((2, len(whole)), np.nan) for name in gaps}
    features = dict(zip(targets.names, targets.members, strict=True))
    for fill in predict(replace(Batch.of(arrays, whole.ordinals), gaps=gaps, seed=seed)):
        values = fill.values
        if not isinstance(values, np.ndarray):
            features[fill.column].encode(fill.values, values := np.empty(len(fill.rows)))
        answers[fill.column][0, fill.rows] = values
        if fill.uncertainty is not None:
            answers[fill.column][1, fill.rows] = fill.uncertainty
    return {
        name: HeldOut(truths[j, gaps[name]], *answers[name][:, gaps[name]])
        for j, name in enumerate(targets.names)
        if name in gaps
    }


_ROWS = 5_000
_HIDDEN = 0.1


class HiddenCells:
    def __init__(self, points: np.ndarray, owners: np.ndarray, seed: int) -> None:
        """`owners` is the column of each axis."""
        rng = np.random.default_rng(seed)
        points = points.take(rng.permutation(points.shape[1])[:_ROWS], axis=1)
        is_hidden = (rng.random((owners[-1] + 1, points.shape[1])) < _HIDDEN)[owners]
        is_hidden &= ~np.isnan(points)
        self.holed, self._at = np.where(is_hidden, np.nan, points), np.flatnonzero(is_hidden)
        self._truth, axes = points.ravel()[self._at], self._at // points.shape[1]
        self._columns = owners[axes]
        means = np.nansum(points, axis=1) / np.maximum(np.sum(~np.isnan(points), axis=1), 1)
        baseline, counts = self._errors(means[axes]), np.sqrt(np.bincount(self._columns))
        # Padded, as a column's few hidden cells may all lie at its mean.
        self._baseline = baseline + 0.1 * counts * baseline.sum() / max(counts.sum(), 1) + 1e-300

    def loss(self, completed: np.ndarray) -> float:
        """Each column's error over that of its mean, averaged: one outlier decides little."""
        ratios = self._errors(completed.ravel()[self._at]) / self._baseline
        return float(ratios.sum() / max(len(ratios), 1))

    def _errors(self, guesses: np.ndarray) -> np.ndarray:
        return np.sqrt(np.bincount(self._columns, (guesses - self._truth) ** 2))


def at_random(observed: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """`observed` and the result are masks of rows by columns."""
    return observed & (rng.random(observed.shape) < share)


def by_patterns(observed: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """Give rows the gaps of other rows, so that columns which go missing together still do."""
    holed = np.flatnonzero(~observed.all(axis=1))
    if not len(holed):
        raise InputError("The data has no gaps whose patterns could be copied. Use --hide random.")
    hidden = observed & ~observed[rng.choice(holed, len(observed))]
    # Half the rows at least stay as they are, or the commonest pattern would blank its columns.
    chance = min(share * observed.sum() / max(hidden.sum(), 1), 0.5)
    return hidden & (rng.random(len(observed)) < chance)[:, None]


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


def score(truth: pa.Array, fills: pa.Array, visible: pa.Array, is_numeric: bool) -> Score:
    """`visible` is the column as the methods saw it."""
    filled = 1 - fills.null_count / len(fills)
    if is_numeric:
        wanted, found = numbers.floats(truth), numbers.floats(fills)
        known = numbers.floats(visible)[numbers.is_finite(visible)]
        mean = known.mean()
        found[~np.isfinite(found)] = mean
        error, baseline = (np.sqrt(np.mean((guess - wanted) ** 2)) for guess in (found, mean))
        spreads = found.var(), wanted.var()
        distance = np.abs(np.sort(found) - np.sort(wanted)).mean() / (
            np.append(known, wanted).std() or 1
        )
    else:
        seen = Counts.of(visible)
        levels = pa.concat_arrays(
            [seen.values, decoded(truth), decoded(fills).drop_null()]
        ).unique()
        wanted, found, mode = codes(truth, levels), codes(fills, levels), seen.counts.argmax()
        found = np.where(found < 0, mode, found)
        error, baseline = np.mean(found != wanted), np.mean(mode != wanted)
        shares = [np.bincount(c, minlength=len(levels)) / len(c) for c in (found, wanted)]
        spreads = 1 - shares[0] @ shares[0], 1 - shares[1] @ shares[1]
        distance = np.abs(shares[0] - shares[1]).sum() / 2
    return {
        "error": float(error),
        "relative_error": float(error / baseline) if baseline > 0 else None,
        "variance_kept": float(spreads[0] / spreads[1]) if spreads[1] > 0 else None,
        "distance": float(distance),
        "filled": filled,
    }

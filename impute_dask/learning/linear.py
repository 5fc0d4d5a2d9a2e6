"""The linear model of a whole table, and how it is fitted: on a sample, then on every row."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from impute_dask.learning.conditional import LEVEL
from impute_dask.learning.features import Features
from impute_dask.learning.gaussian import NOTHING, Gaussian, Gram
from impute_dask.statistics.data import Data
from impute_dask.table.batch import Batch
from impute_dask.table.stored import stored

MOST_PASSES = 5
_MOST_LEVELS = 32
_MOST_LEVEL_DIMENSIONS = 256
_MOST_JOINT_DIMENSIONS = 384
_BLOCK_DIMENSIONS = 128
_ROWS_A_DIMENSION = 500
"""With so many rows for each dimension, a ridge changes nothing."""
_RIDGES = (1.0, 0.3, 0.1, 0.03, 0.01, 1e-3, 1e-4)
_HELD_OUT = 0.15


def sample_rows(data: Data) -> int:
    """A sample on which a sweep takes about the same time at any width."""
    width = max(len({*data.targets, *data.predictors}), 1)
    return int(np.clip(1_000_000 // width, 4_000, 50_000))


@stored("linear")
class Linear:
    features: Features
    blocks: list[Gaussian]
    """Usually one. A very wide table is cut into blocks of correlated columns."""
    changes: np.ndarray
    """For each sweep and feature, how far its predictions moved."""
    passes: int = 0

    @classmethod
    def on_sample(
        cls, features: Features, values: np.ndarray, seed: int, sweeps: int, tolerance: float
    ) -> "Linear":
        widths = _widths(features)
        model = cls(features, [], np.empty((0, len(features))))
        for members in _blocks(features, values, widths):
            start = Gaussian.independent(features, members, widths)
            model.blocks.append(_with_ridge(start.maximize(start.expect(values)), values, seed))
        return model.settled(values, sweeps, tolerance)

    def settled(self, values: np.ndarray, sweeps: int, tolerance: float) -> "Linear":
        """Sweep over these rows alone, from where the model stands, until it stops moving."""
        model = replace(self, changes=self.changes[:0])
        path: list[list[Gaussian]] = []
        while len(model.changes) < sweeps and not model.has_settled(tolerance):
            if len(path) == 3:
                leaps = [Gaussian.leap(*steps) for steps in zip(*path, strict=True)]
                model, path = replace(model, blocks=leaps), []
            model = model.swept([block.expect(values) for block in model.blocks])
            path.append(model.blocks)
        return model

    def refined(self, data: Data, tolerance: float) -> "Linear":
        """Sweep over all rows, one pass each, until the coefficients settle."""
        model = self
        for passes in range(1, MOST_PASSES + 1):
            grams = data.reduce(model.expect, _merge, self.features.names)
            model = replace(model.swept(grams), passes=passes)
            if model.has_settled(tolerance):
                break
        return model

    def expect(self, batch: Batch) -> list[Gram]:
        values = self.features.matrix(batch)
        return [block.expect(values) for block in self.blocks]

    def swept(self, grams: list[Gram]) -> "Linear":
        blocks = [block.maximize(gram) for block, gram in zip(self.blocks, grams, strict=True)]
        change = np.zeros(len(self.features))
        for after, before in zip(blocks, self.blocks, strict=True):
            change[after.features] = after.change_since(before)
        return replace(self, blocks=blocks, changes=np.vstack([self.changes, change]))

    def has_settled(self, tolerance: float) -> bool:
        return len(self.changes) > 0 and bool((self.changes[-1] <= tolerance).all())

    def complete(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The rows, standardized and centred, with each gap at its conditional mean."""
        return _joined([block.complete(values, rows) for block in self.blocks])

    def complete_with_errors(
        self, values: np.ndarray, rows: np.ndarray, noise: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The completed rows, and at their gaps the standard errors, in standard deviations.

        With standard normal `noise` in the gaps' dimensions, each row's gaps are a joint draw.
        """
        parts, errors, start = [], [], 0
        for block in self.blocks:
            span = slice(start, start := start + block.dimensions)
            own = NOTHING if noise is None else np.ascontiguousarray(noise[:, span])
            errors.append(np.zeros((len(rows), block.dimensions), np.float32))
            parts.append(block.complete(values, rows, errors[-1], own))
        return _joined(parts), _joined(errors)

    @cached_property
    def related(self) -> dict[int, np.ndarray]:
        """For each feature, the others of its block that may predict it, the most telling first."""
        found, predicts = {}, self.features.predicts
        for block in self.blocks:
            members = block.features.astype(np.int64)
            for j, scores in zip(members.tolist(), block.relevance().round(6), strict=True):
                ranked = members[np.argsort(-scores, kind="stable")]
                found[j] = ranked[predicts[ranked] & (ranked != j)]
        return found

    @cached_property
    def spans(self) -> dict[int, slice]:
        """Each feature's dimensions in a completed row."""
        spans, offset = dict[int, slice](), 0
        for block in self.blocks:
            starts = (block.starts + offset).tolist()
            spans |= dict(zip(block.features.tolist(), map(slice, starts, starts[1:]), strict=True))
            offset += block.dimensions
        return spans

    @cached_property
    def mean(self) -> np.ndarray:
        return np.concatenate([block.mean for block in self.blocks])

    def number(self, feature: int, completed: np.ndarray, at: np.ndarray | slice) -> np.ndarray:
        """A numeric feature of some completed rows, in natural units."""
        dimension, about = self.spans[feature].start, self.features[feature]
        return (completed[at, dimension] + self.mean[dimension]) * about.scale + about.center

    def level(self, feature: int, completed: np.ndarray, at: np.ndarray) -> np.ndarray:
        """The code of a category's level with the largest expectation, in some completed rows."""
        shares = (completed[at, self.spans[feature]] + self.mean[self.spans[feature]]) / LEVEL
        return np.column_stack([1 - shares.sum(axis=1), shares]).argmax(axis=1)

    def convergence(self, tolerance: float) -> dict[str, Any]:
        return {
            "sweeps": len(self.changes),
            "passes": self.passes,
            "ridge": max((block.ridge for block in self.blocks), default=0.0),
            "convergence": {
                name: {"converged": bool(trace[-1] <= tolerance), "change": trace.round(6).tolist()}
                for name, trace in zip(self.features.names, self.changes.T, strict=True)
            },
        }


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.hstack(parts)


def _merge(parts: list[list[Gram]]) -> list[Gram]:
    return [Gram.merge(grams) for grams in zip(*parts, strict=True)]


def _widths(features: Features) -> np.ndarray:
    """The dimensions of each feature. Categories with the most levels give way first."""
    wanted = np.array([1 if f.levels is None else len(f.levels) - 1 for f in features.members], int)
    for most in range(_MOST_LEVELS, 0, -1):
        widths = np.clip(wanted, 1, most)
        if np.sum(widths - 1) <= _MOST_LEVEL_DIMENSIONS:
            break
    return widths


def _blocks(features: Features, values: np.ndarray, widths: np.ndarray) -> list[np.ndarray]:
    """A row costs the cube of its gaps, so a very wide table is modelled in parts."""
    everything = np.arange(len(features))
    if widths.sum() <= _MOST_JOINT_DIMENSIONS:
        return [everything] if len(features) else []
    rows = np.nan_to_num((values - features.centers[:, None]) / features.scales[:, None])
    rows -= rows.mean(axis=1, keepdims=True)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True) + 1e-30
    affinity = (rows @ rows.T) ** 4
    is_free, found = np.ones(len(features), bool), []
    while is_free.any():
        members: list[int] = []
        pull = np.zeros(len(features))
        while is_free.any() and widths[members].sum() < _BLOCK_DIMENSIONS:
            members.append(int(np.where(is_free, pull, -1).argmax()))
            is_free[members[-1]] = False
            pull += affinity[members[-1]]
        found.append(np.sort(members))
    return found


def _with_ridge(block: Gaussian, values: np.ndarray, seed: int) -> Gaussian:
    """Hide some cells, and lower the ridge for as long as they are predicted better."""
    rows = np.arange(values.shape[1])
    if len(rows) >= _ROWS_A_DIMENSION * block.dimensions:
        return block
    truth = block.complete(values, rows) + block.mean
    is_hidden = (np.random.default_rng(seed).random(values.shape) < _HELD_OUT) & ~np.isnan(values)
    holed = np.where(is_hidden, np.nan, values)
    is_scored = np.repeat(is_hidden[block.features], np.diff(block.starts), axis=0).T
    baseline = np.sum(((truth - block.mean) * is_scored) ** 2, axis=0)
    if not (baseline > 0).any():
        return replace(block, ridge=_RIDGES[-2])
    weights = (baseline > 0) / np.repeat(np.diff(block.starts), np.diff(block.starts))
    baseline += 0.01 * is_scored.sum(axis=0) + 1e-30

    trial, best, least = (
        replace(block, covariance=np.diag(np.diag(block.covariance))),
        block,
        np.inf,
    )
    for ridge in _RIDGES:
        trial = replace(trial, ridge=ridge)
        for _ in range(3 if block.dimensions < _BLOCK_DIMENSIONS else 2):
            trial = trial.maximize(trial.expect(holed))
        errors = (trial.complete(holed, rows) + trial.mean - truth) * is_scored
        loss = weights @ np.sqrt(np.sum(errors**2, axis=0) / baseline)
        if loss > least:
            break
        best, least = trial, loss
    return best

"""The multivariate normal model of a whole table, fitted by EM on a sample and then on all rows.

The constants are empirical.
"""

import operator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from impute_dask.models.features import Features
from impute_dask.models.gaussian.kernels import LEVEL
from impute_dask.models.gaussian.normal import UNUSED, Gaussian, with_ridge
from impute_dask.models.linalg import Gram
from impute_dask.stats.data import Data
from impute_dask.table.batch import Batch
from impute_dask.table.stored import stored

MAX_PASSES = 5
_MAX_JOINT_DIMENSIONS = 384
_BLOCK_DIMENSIONS = 128
_MAX_REPLAYS = 10
_MAX_REPLAY_CHANGE = 10
"""Times the tolerance. Of a larger change, replays would miss more than the tolerance."""


@stored("linear", "features blocks changes passes")
class JointModel:
    features: Features
    blocks: list[Gaussian]
    """Usually one. A very wide table is cut into blocks of correlated columns."""
    changes: np.ndarray
    """For each sweep and feature, how far its predictions moved."""
    passes: int = 0

    @classmethod
    def on_sample(
        cls, features: Features, values: np.ndarray, seed: int, sweeps: int, tolerance: float
    ) -> "JointModel":
        model = cls(features, [], np.empty((0, len(features))))
        for members in _correlated_blocks(features, values):
            start = Gaussian.independent(features, members, features.widths)
            model.blocks.append(with_ridge(start.em_step(values), values, seed))
        return model.iterate(values, sweeps, tolerance)

    def iterate(self, values: np.ndarray, sweeps: int, tolerance: float) -> "JointModel":
        """Continue EM on these rows until it converges, with a SQUAREM step every third sweep."""
        model = replace(self, changes=self.changes[:0])
        path: list[list[Gaussian]] = []
        while len(model.changes) < sweeps and not model.has_converged(tolerance):
            if len(path) == 3:
                extrapolated = [Gaussian.squarem_step(*steps) for steps in zip(*path, strict=True)]
                model, path = replace(model, blocks=extrapolated), []
            model = model.sweep_once(values)
            path.append(model.blocks)
        return model

    def fit_all_rows(self, data: Data, sample: np.ndarray, tolerance: float) -> "JointModel":
        """Continue EM on all rows, one pass for each sweep, until it converges.

        Further sweeps would move the model much as they move it on the `sample`, so they are
        replayed there (a control variate, as in Chen et al., 2018). That spares most passes.
        """
        model = self
        for passes in range(1, MAX_PASSES + 1):
            start = model
            grams = data.reduce(start._expect, _merge, self.features.names)
            model = exact = start._with_blocks(list(map(Gaussian.maximize, start.blocks, grams)))
            if not model.has_converged(tolerance):
                origins = start.sweep_once(sample).blocks
                for _ in range(_MAX_REPLAYS):
                    ends = model.sweep_once(sample).blocks
                    shifted = map(Gaussian.shifted, exact.blocks, origins, ends)
                    model = model._with_blocks(list(shifted))
                    if model.has_converged(tolerance / 2):
                        break
            model = replace(model, passes=passes)
            is_near = start._with_blocks(model.blocks).has_converged(_MAX_REPLAY_CHANGE * tolerance)
            is_replayed = not any(map(operator.is_, model.blocks, exact.blocks))
            is_reliable = is_replayed and is_near and model.has_converged(tolerance)
            if exact.has_converged(tolerance) or is_reliable:
                break
        return model

    def sweep_once(self, values: np.ndarray) -> "JointModel":
        return self._with_blocks([block.em_step(values) for block in self.blocks])

    def has_converged(self, tolerance: float) -> bool:
        return len(self.changes) > 0 and bool((self.changes[-1] <= tolerance).all())

    def complete(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The rows, standardized and centred, with each gap at its conditional mean."""
        return _side_by_side([block.complete(values, rows) for block in self.blocks])

    def complete_with_errors(
        self, values: np.ndarray, rows: np.ndarray, noise: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The completed rows, and at their gaps the standard errors, in standard deviations.

        With standard normal `noise` in the gaps' dimensions, each row's gaps are a joint draw.
        """
        parts, errors, start = [], [], 0
        for block in self.blocks:
            span = slice(start, start := start + block.dimensions)
            block_noise = UNUSED if noise is None else np.ascontiguousarray(noise[:, span])
            errors.append(np.zeros((len(rows), block.dimensions), np.float32))
            parts.append(block.complete(values, rows, errors[-1], block_noise))
        return _side_by_side(parts), _side_by_side(errors)

    @cached_property
    def related(self) -> dict[int, np.ndarray]:
        """For each feature, the others of its block that may predict it, most relevant first."""
        related, predicts = {}, self.features.predicts
        for block in self.blocks:
            members = block.features.astype(np.int64)
            for j, scores in zip(members.tolist(), block.relevance().round(6), strict=True):
                ranked = members[np.argsort(-scores, kind="stable")]
                related[j] = ranked[predicts[ranked] & (ranked != j)]
        return related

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
        dimension = self.spans[feature].start
        return self.features[feature].natural(completed[at, dimension] + self.mean[dimension])

    def error(self, feature: int, errors: np.ndarray, at: np.ndarray) -> np.ndarray:
        """The standard error of a numeric feature in some completed rows, in natural units."""
        return errors[at, self.spans[feature].start] * np.float64(self.features[feature].scale)

    def shares(self, feature: int, completed: np.ndarray, at: np.ndarray) -> np.ndarray:
        """The expectation of each of a category's levels, in some completed rows."""
        span = self.spans[feature]
        shares = (completed[at, span] + self.mean[span]) / LEVEL
        shares = np.column_stack([1 - shares.sum(axis=1), shares])
        return shares[:, : self.features.level_counts[feature]]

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

    def _expect(self, batch: Batch) -> list[Gram]:
        values = self.features.matrix(batch)
        return [block.expect(values) for block in self.blocks]

    def _with_blocks(self, blocks: list[Gaussian]) -> "JointModel":
        """With these blocks, and one more sweep on record."""
        change = np.zeros(len(self.features))
        for after, before in zip(blocks, self.blocks, strict=True):
            change[after.features] = after.change_since(before)
        return replace(self, blocks=blocks, changes=np.vstack([self.changes, change]))


def _side_by_side(parts: list[np.ndarray]) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.hstack(parts)


def _merge(parts: list[list[Gram]]) -> list[Gram]:
    return [Gram.merge(grams) for grams in zip(*parts, strict=True)]


def _correlated_blocks(features: Features, values: np.ndarray) -> list[np.ndarray]:
    """Cluster the features of a very wide table greedily, as a row costs the cube of its gaps."""
    everything, widths = np.arange(len(features)), features.widths
    if widths.sum() <= _MAX_JOINT_DIMENSIONS:
        return [everything] if len(features) else []
    rows = np.nan_to_num((values - features.centers[:, None]) / features.scales[:, None])
    rows -= rows.mean(axis=1, keepdims=True)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True) + 1e-30
    affinity = (rows @ rows.T) ** 4
    is_free, blocks = np.ones(len(features), bool), []
    while is_free.any():
        members: list[int] = []
        block_affinity = np.zeros(len(features))
        while is_free.any() and widths[members].sum() < _BLOCK_DIMENSIONS:
            members.append(int(np.where(is_free, block_affinity, -1).argmax()))
            is_free[members[-1]] = False
            block_affinity += affinity[members[-1]]
        blocks.append(np.sort(members))
    return blocks

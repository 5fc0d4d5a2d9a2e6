"""A mixed table as points in space: numbers standardized, and an axis for each common level."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from impute_dask.learning.features import Features, rows_with, sample_rows
from impute_dask.statistics.data import Data
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Fill
from impute_dask.table.stored import stored
from impute_dask.threads import blocks, fan_out

_CELLS_IN_CACHE = 100_000


def sampled(data: Data) -> tuple[Features, np.ndarray]:
    """The features, and the matrix of a sample that is small enough for hundreds of sweeps."""
    features, sample = Features.sampled(data, sample_rows(data, 400_000, most=20_000))
    return features, features.matrix(sample)


@stored("design")
class Design:
    features: Features
    starts: np.ndarray
    """Feature j has the axes from `starts[j]` to `starts[j + 1]`."""
    centers: np.ndarray
    scales: np.ndarray

    @classmethod
    def of(cls, features: Features, standardize: bool = True) -> "Design":
        # The commonest level has an axis too, so that it lies as far from each other level.
        starts = np.append(0, np.cumsum(features.widths + (features.level_counts > 1)))
        if standardize:
            return cls(features, starts, features.centers, features.scales)
        return cls(features, starts, np.zeros(len(features)), np.ones(len(features)))

    @property
    def dimensions(self) -> int:
        return int(self.starts[-1])

    @cached_property
    def owners(self) -> np.ndarray:
        """The feature of each axis."""
        return np.repeat(np.arange(len(self.features)), np.diff(self.starts))

    @property
    def is_number(self) -> np.ndarray:
        return ~self.features.is_category[self.owners]

    def axes(self, feature: int) -> slice:
        return slice(self.starts[feature], self.starts[feature + 1])

    def points(self, values: np.ndarray) -> np.ndarray:
        """From `Features.matrix`, in the same layout. A gap is NaN on all its feature's axes."""
        points = np.empty((self.dimensions, values.shape[1]))
        for j, feature in enumerate(self.features.members):
            own = points[self.axes(j)]
            if feature.levels is None:
                np.subtract(values[j], self.centers[j], out=own[0])
                own /= self.scales[j]
            else:
                own[:] = np.arange(len(own))[:, None] == values[j]
                own[:, np.isnan(values[j])] = np.nan
        return points

    def fills(self, batch: Batch, guess: Callable[[np.ndarray], np.ndarray]) -> list[Fill]:
        """Fill the gaps from `guess`, which completes some points: with a number, or with the
        level whose axis is highest."""
        values, gaps = self.features.evidence(batch)
        rows, position = rows_with(gaps, len(batch))
        at = {j: position[wanted] for j, wanted in gaps.items()}
        answers = {j: np.empty(len(wanted)) for j, wanted in gaps.items()}

        def run(part: slice) -> None:
            guesses = guess(self.points(values.take(rows[part], axis=1)))
            for j, out in answers.items():
                own = slice(*np.searchsorted(at[j], (part.start, part.stop)))
                found = guesses[self.axes(j), at[j][own] - part.start]
                if self.features[j].levels is None:
                    out[own] = found[0] * self.scales[j] + self.centers[j]
                else:
                    # Rounded, so that a tie goes to the commonest level on any machine.
                    out[own] = found.round(9).argmax(axis=0)

        fan_out(run, blocks(len(rows), max(_CELLS_IN_CACHE // self.dimensions, 256)))
        return [self.features[j].fill(gaps[j], found) for j, found in answers.items()]

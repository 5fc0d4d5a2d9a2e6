"""Every column's regression on the others, held as one mean and one covariance matrix.

Chooses how much is added to each variance, for columns that are many or collinear.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from impute_dask.models.features import Features
from impute_dask.models.gaussian.kernels import complete_rows, leave_out
from impute_dask.models.linalg import Gram
from impute_dask.table.stored import stored
from impute_dask.threads import blocks, thread_map

_ROWS_IN_CACHE = 4096
_ROWS_PER_THREAD = 8 * _ROWS_IN_CACHE
_LONGEST_LEAP = 32
NOTHING = np.empty((0, 0))
_NO_ERRORS = np.empty((0, 0), np.float32)


@stored("gaussian", "features starts centers weights mean covariance ridge")
class Gaussian:
    """A normal model of some features. See `complete_rows` for the layout."""

    features: np.ndarray
    starts: np.ndarray
    centers: np.ndarray
    weights: np.ndarray
    mean: np.ndarray
    covariance: np.ndarray
    ridge: float = 1e-6

    @classmethod
    def independent(cls, features: Features, members: np.ndarray, widths: np.ndarray) -> "Gaussian":
        """The starting point: no feature says anything about another."""
        # The widest come first, so that rows share the largest part of their factors.
        members = members[np.argsort(-widths[members], kind="stable")]
        starts = np.append(0, np.cumsum(widths[members])).astype(np.uint32)
        weights = np.where(features.is_category, 0.0, 1 / features.scales)[members]
        mean, covariance = np.zeros(starts[-1]), np.eye(starts[-1])
        centers = features.centers[members]
        return cls(members.astype(np.uint32), starts, centers, weights, mean, covariance)

    @property
    def dimensions(self) -> int:
        return len(self.mean)

    @cached_property
    def precision(self) -> np.ndarray:
        inverse = np.linalg.inv(self.covariance + self.ridge * np.eye(self.dimensions))
        return (inverse + inverse.T) / 2

    def complete(
        self,
        values: np.ndarray,
        rows: np.ndarray,
        errors: np.ndarray = _NO_ERRORS,
        noise: np.ndarray = NOTHING,
    ) -> np.ndarray:
        """The rows, standardized and centred, with each gap at its conditional mean."""
        out = np.empty((len(rows), self.dimensions))

        def run(part: slice) -> None:
            own, results = rows[part], (out[part], NOTHING, errors[part], noise[part])
            self._run(values, own, self._order(values, own), *results)

        thread_map(run, blocks(len(rows), _ROWS_PER_THREAD))
        return out

    def cross_guesses(self, values: np.ndarray, shown: np.ndarray, folds: np.ndarray) -> np.ndarray:
        """Each cell's expectation given the rest of its row in `shown`, and its standard error,
        under a model that was fitted to the `values` of the other folds."""
        found = np.zeros((2, len(folds), self.dimensions))
        members = [np.flatnonzero(folds == fold) for fold in np.unique(folds)]
        grams = [self.expect(values.take(rows, axis=1)) for rows in members]
        for fold, rows in enumerate(members):
            others = grams[:fold] + grams[fold + 1 :]
            model = self.maximize(Gram.merge(others or grams))
            errors = np.zeros((len(rows), self.dimensions), np.float32)
            completed = model.complete(shown, rows, errors)
            is_gap = np.ascontiguousarray(np.isnan(shown[np.ix_(self.features, rows)]).T)
            pulls = completed @ model.precision
            leave_out(is_gap, self.starts, model.precision, pulls, completed, errors)
            found[:, rows] = completed + model.mean, errors
        return found

    def relevance(self) -> np.ndarray:
        """How much each feature says about each other: alone, and given all the rest."""
        starts, total = self.starts[:-1].astype(np.intp), np.zeros(())
        for matrix in (self.covariance + self.ridge * np.eye(self.dimensions), self.precision):
            squares = matrix**2 / np.outer(np.diag(matrix), np.diag(matrix))
            pairs = np.maximum.reduceat(np.maximum.reduceat(squares, starts, 0), starts, 1)
            total = total + np.sqrt(pairs) * (2 if matrix is self.precision else 1)
        return total

    def expect(self, values: np.ndarray) -> Gram:
        """The expected Gram matrix: that of the completed rows, plus their gaps' covariance.

        Without that correction the regressions would learn from their own fills, and overfit.
        """

        def gram(share: slice) -> Gram:
            rows, d = np.arange(share.start, share.stop), self.dimensions
            rows = rows[self._order(values, rows)]
            sums, products, hidden = np.zeros(d), np.zeros((d, d)), np.zeros((d, d))
            buffer, ones = np.empty((_ROWS_IN_CACHE, d)), np.ones(_ROWS_IN_CACHE)
            for part in blocks(len(rows), _ROWS_IN_CACHE):
                out = buffer[: part.stop - part.start]
                self._run(values, rows[part], np.arange(len(out)), out, hidden, _NO_ERRORS, NOTHING)
                sums += ones[: len(out)] @ out
                products += out.T @ out
            return Gram(len(rows), sums, products + np.triu(hidden) + np.triu(hidden, 1).T)

        return Gram.merge(
            thread_map(gram, blocks(values.shape[1], _ROWS_PER_THREAD) or [slice(0, 0)])
        )

    def maximize(self, gram: Gram) -> "Gaussian":
        shift = gram.sums / gram.rows
        covariance = gram.products / gram.rows - np.outer(shift, shift)
        return replace(self, mean=self.mean + shift, covariance=covariance)

    @staticmethod
    def squarem_step(first: "Gaussian", second: "Gaussian", third: "Gaussian") -> "Gaussian":
        """Extrapolate sweeps that crawl because much is missing (Varadhan and Roland, 2008)."""
        a, b, c = (np.vstack([g.mean, g.covariance]) for g in (first, second, third))
        step, bend = b - a, c - 2 * b + a
        length = min(np.linalg.norm(step) / (np.linalg.norm(bend) + 1e-30), _LONGEST_LEAP)
        while length > 1.1:
            far = a + 2 * length * step + length**2 * bend
            if np.linalg.eigvalsh(far[1:])[0] > -third.ridge / 2:
                return replace(third, mean=far[0], covariance=far[1:])
            length = (length + 1) / 2
        return third

    def moved(self, start: "Gaussian", end: "Gaussian") -> "Gaussian":
        """Shifted as far as from `start` to `end`, unless that would make a variance negative."""
        covariance = self.covariance + end.covariance - start.covariance
        if np.linalg.eigvalsh(covariance)[0] <= -self.ridge / 2:
            return self
        return replace(self, mean=self.mean + end.mean - start.mean, covariance=covariance)

    def change_since(self, before: "Gaussian") -> np.ndarray:
        """How far each feature's predictions moved, in standard deviations."""
        now, then = (g.precision / np.diag(g.precision)[:, None] for g in (self, before))
        slopes, intercepts = now - then, then @ (self.mean - before.mean)
        squares = np.sum(slopes @ self.covariance * slopes, axis=1) + intercepts**2
        return np.sqrt(np.maximum.reduceat(np.abs(squares), self.starts[:-1].astype(np.intp)))

    def _order(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Brings together the rows that lack the same categories, which can share a factor."""
        patterns = np.zeros(len(rows), np.uint16)
        for j in self.features[np.diff(self.starts) > 1][:16]:
            patterns = patterns << 1 | np.isnan(values[j].take(rows))
        return np.argsort(patterns, kind="stable")

    def _run(
        self, values: np.ndarray, rows: np.ndarray, order: np.ndarray, *results: np.ndarray
    ) -> None:
        layout = self.features, self.starts, self.centers, self.weights
        complete_rows(values, rows, order, *layout, self.mean, self.precision, *results)


_ROWS_PER_DIMENSION = 200
"""With so many rows for each dimension, a ridge changes nothing."""
_RIDGES = (1.0, 0.3, 0.1, 0.03, 0.01, 1e-3, 1e-4)
_HELD_OUT = 0.15
_MANY_DIMENSIONS = 128


def with_ridge(block: Gaussian, values: np.ndarray, seed: int) -> Gaussian:
    """Hide some cells, and lower the ridge for as long as they are predicted better."""
    rows = np.arange(values.shape[1])
    if len(rows) >= _ROWS_PER_DIMENSION * block.dimensions:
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

    trial = replace(block, covariance=np.diag(np.diag(block.covariance)))
    best, least = block, np.inf
    for ridge in _RIDGES:
        trial = replace(trial, ridge=ridge)
        for _ in range(3 if block.dimensions < _MANY_DIMENSIONS else 2):
            trial = trial.maximize(trial.expect(holed))
        errors = (trial.complete(holed, rows) + trial.mean - truth) * is_scored
        loss = weights @ np.sqrt(np.sum(errors**2, axis=0) / baseline)
        if loss > least:
            break
        best, least = trial, loss
    return best

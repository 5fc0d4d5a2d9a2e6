"""The multivariate normal, fitted by expectation-maximization (Dempster, Laird and Rubin, 1977).

One mean and one covariance matrix hold every column's regression on the others. The constants are
empirical.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from impute_dask.models.features import Features
from impute_dask.models.gaussian.kernels import complete_rows, leave_out
from impute_dask.models.linalg import Gram
from impute_dask.models.masking import AtRandom, Masking
from impute_dask.models.validation import Scorer
from impute_dask.table.stored import stored
from impute_dask.threads import blocks, thread_map

_ROWS_IN_CACHE = 4096
_ROWS_PER_THREAD = 8 * _ROWS_IN_CACHE
_MAX_STEP_LENGTH = 32
UNUSED = np.empty((0, 0))
_NO_ERRORS = np.empty((0, 0), np.float32)
_ROWS_PER_DIMENSION = 200
"""With so many rows for each dimension, a ridge changes nothing."""
_RIDGES = (1.0, 0.3, 0.1, 0.03, 0.01, 1e-3, 1e-4)
_RIDGE_MASKING = AtRandom(0.15)
_MANY_DIMENSIONS = 128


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
        """The starting point of EM: independent standard normal features."""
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
        noise: np.ndarray = UNUSED,
    ) -> np.ndarray:
        """The rows, standardized and centred, with each gap at its conditional mean."""
        out = np.empty((len(rows), self.dimensions))

        def run(part: slice) -> None:
            order = self._order(values, rows[part])
            self._run(values, rows[part], order, out[part], UNUSED, errors[part], noise[part])

        thread_map(run, blocks(len(rows), _ROWS_PER_THREAD))
        return out

    def out_of_fold(
        self, values: np.ndarray, predictors: np.ndarray, folds: np.ndarray
    ) -> np.ndarray:
        """Each cell's expectation given the rest of its row in `predictors`, and its standard
        error, under a model that was fitted to the `values` of the other folds."""
        predictions = np.zeros((2, len(folds), self.dimensions))
        members = [np.flatnonzero(folds == fold) for fold in np.unique(folds)]
        grams = [self.expect(values.take(rows, axis=1)) for rows in members]
        for fold, rows in enumerate(members):
            others = grams[:fold] + grams[fold + 1 :]
            model = self.maximize(Gram.merge(others or grams))
            errors = np.zeros((len(rows), self.dimensions), np.float32)
            completed = model.complete(predictors, rows, errors)
            is_gap = np.ascontiguousarray(np.isnan(predictors[np.ix_(self.features, rows)]).T)
            scores = completed @ model.precision
            leave_out(is_gap, self.starts, model.precision, scores, completed, errors)
            predictions[:, rows] = completed + model.mean, errors
        return predictions

    def relevance(self) -> np.ndarray:
        """For each pair of features, their absolute correlation plus twice the partial one."""
        starts, total = self.starts[:-1].astype(np.intp), np.zeros(())
        for matrix in (self.covariance + self.ridge * np.eye(self.dimensions), self.precision):
            squares = matrix**2 / np.outer(np.diag(matrix), np.diag(matrix))
            pairs = np.maximum.reduceat(np.maximum.reduceat(squares, starts, 0), starts, 1)
            total = total + np.sqrt(pairs) * (2 if matrix is self.precision else 1)
        return total

    def expect(self, values: np.ndarray) -> Gram:
        """The E-step: the Gram matrix of the completed rows, plus their gaps' covariance.

        Without that correction the regressions would learn from their own fills, and overfit.
        """

        def gram(block: slice) -> Gram:
            rows, d = np.arange(block.start, block.stop), self.dimensions
            rows = rows[self._order(values, rows)]
            sums, products, correction = np.zeros(d), np.zeros((d, d)), np.zeros((d, d))
            buffer, ones = np.empty((_ROWS_IN_CACHE, d)), np.ones(_ROWS_IN_CACHE)
            for part in blocks(len(rows), _ROWS_IN_CACHE):
                out = buffer[: part.stop - part.start]
                order = np.arange(len(out))
                self._run(values, rows[part], order, out, correction, _NO_ERRORS, UNUSED)
                sums += ones[: len(out)] @ out
                products += out.T @ out
            return Gram(len(rows), sums, products + np.triu(correction) + np.triu(correction, 1).T)

        parts = blocks(values.shape[1], _ROWS_PER_THREAD) or [slice(0, 0)]
        return Gram.merge(thread_map(gram, parts))

    def maximize(self, gram: Gram) -> "Gaussian":
        shift = gram.sums / gram.rows
        covariance = gram.products / gram.rows - np.outer(shift, shift)
        return replace(self, mean=self.mean + shift, covariance=covariance)

    def em_step(self, values: np.ndarray) -> "Gaussian":
        return self.maximize(self.expect(values))

    @staticmethod
    def squarem_step(first: "Gaussian", second: "Gaussian", third: "Gaussian") -> "Gaussian":
        """SQUAREM (Varadhan and Roland, 2008): extrapolate EM, which is slow if much is missing."""
        a, b, c = (np.vstack([g.mean, g.covariance]) for g in (first, second, third))
        step, curvature = b - a, c - 2 * b + a
        length = min(np.linalg.norm(step) / (np.linalg.norm(curvature) + 1e-30), _MAX_STEP_LENGTH)
        while length > 1.1:
            extrapolated = a + 2 * length * step + length**2 * curvature
            if np.linalg.eigvalsh(extrapolated[1:])[0] > -third.ridge / 2:
                return replace(third, mean=extrapolated[0], covariance=extrapolated[1:])
            length = (length + 1) / 2
        return third

    def shifted(self, start: "Gaussian", end: "Gaussian") -> "Gaussian":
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
        """Groups the rows that lack the same categories, which can share a Cholesky factor."""
        patterns = np.zeros(len(rows), np.uint16)
        for j in self.features[np.diff(self.starts) > 1][:16]:
            patterns = patterns << 1 | np.isnan(values[j].take(rows))
        return np.argsort(patterns, kind="stable")

    def _run(
        self, values: np.ndarray, rows: np.ndarray, order: np.ndarray, *results: np.ndarray
    ) -> None:
        layout = self.features, self.starts, self.centers, self.weights
        complete_rows(values, rows, order, *layout, self.mean, self.precision, *results)


def with_ridge(
    block: Gaussian, values: np.ndarray, seed: int, masking: Masking = _RIDGE_MASKING
) -> Gaussian:
    """Lower the ridge while that predicts hidden cells better. For many or collinear columns."""
    rows, d, widths = np.arange(values.shape[1]), block.dimensions, np.diff(block.starts)
    if len(rows) >= _ROWS_PER_DIMENSION * d:
        return block
    is_hidden = masking(~np.isnan(values), np.random.default_rng(seed))
    masked = np.where(is_hidden, np.nan, values)
    truth = (block.complete(values, rows) + block.mean).T
    scorer = Scorer(truth, np.repeat(is_hidden[block.features], widths, axis=0), np.arange(d), d)
    baseline = scorer.squared_errors(block.mean[:, None])
    if not baseline.any():
        return replace(block, ridge=_RIDGES[-2])
    weights = (baseline > 0) / np.repeat(widths, widths)
    baseline += 0.01 * scorer.counts + 1e-30

    candidate = replace(block, covariance=np.diag(np.diag(block.covariance)))
    best, best_loss = block, np.inf
    for ridge in _RIDGES:
        candidate = replace(candidate, ridge=ridge)
        for _ in range(3 if d < _MANY_DIMENSIONS else 2):
            candidate = candidate.em_step(masked)
        errors = scorer.squared_errors((candidate.complete(masked, rows) + candidate.mean).T)
        if (loss := weights @ np.sqrt(errors / baseline)) > best_loss:
            break
        best, best_loss = candidate, loss
    return best

"""Every column's regression on the others, held as one mean and one covariance matrix."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from impute_dask.learning.conditional import complete_rows
from impute_dask.learning.features import Features
from impute_dask.table.stored import stored
from impute_dask.threads import blocks, fan_out

_ROWS_IN_CACHE = 4096
_ROWS_A_THREAD = 8 * _ROWS_IN_CACHE
_LONGEST_LEAP = 32
_NO_COVARIANCE = np.empty((0, 0))


class Gram(NamedTuple):
    """The sufficient statistics of some rows, about the mean of the model that completed them."""

    rows: int
    sums: np.ndarray
    products: np.ndarray

    @classmethod
    def merge(cls, parts: Sequence["Gram"]) -> "Gram":
        return cls._make(sum(terms) for terms in zip(*parts, strict=True))


@stored("gaussian")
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

    def complete(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The rows, standardized and centred, with each gap at its conditional mean."""
        out = np.empty((len(rows), self.dimensions))
        parts = blocks(len(rows), _ROWS_A_THREAD)
        fan_out(lambda part: self._run(values, rows[part], out[part], _NO_COVARIANCE), parts)
        return out

    def expect(self, values: np.ndarray) -> Gram:
        """The expected Gram matrix: that of the completed rows, plus their gaps' covariance.

        Without that correction the regressions would learn from their own fills, and overfit.
        """

        def gram(share: slice) -> Gram:
            rows, d = np.arange(share.start, share.stop), self.dimensions
            sums, products, hidden = np.zeros(d), np.zeros((d, d)), np.zeros((d, d))
            buffer, ones = np.empty((_ROWS_IN_CACHE, d)), np.ones(_ROWS_IN_CACHE)
            for part in blocks(len(rows), _ROWS_IN_CACHE):
                out = buffer[: part.stop - part.start]
                self._run(values, rows[part], out, hidden)
                sums += ones[: len(out)] @ out
                products += out.T @ out
            return Gram(len(rows), sums, products + hidden + np.tril(hidden, -1).T)

        return Gram.merge(fan_out(gram, blocks(values.shape[1], _ROWS_A_THREAD) or [slice(0, 0)]))

    def maximize(self, gram: Gram) -> "Gaussian":
        shift = gram.sums / gram.rows
        covariance = gram.products / gram.rows - np.outer(shift, shift)
        return replace(self, mean=self.mean + shift, covariance=covariance)

    @staticmethod
    def leap(first: "Gaussian", second: "Gaussian", third: "Gaussian") -> "Gaussian":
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

    def change_since(self, before: "Gaussian") -> np.ndarray:
        """How far each feature's predictions moved, in standard deviations."""
        now, then = (g.precision / np.diag(g.precision)[:, None] for g in (self, before))
        slopes, intercepts = now - then, then @ (self.mean - before.mean)
        squares = np.sum(slopes @ self.covariance * slopes, axis=1) + intercepts**2
        return np.sqrt(np.maximum.reduceat(np.abs(squares), self.starts[:-1].astype(np.intp)))

    def _run(
        self, values: np.ndarray, rows: np.ndarray, out: np.ndarray, covariance: np.ndarray
    ) -> None:
        layout = self.features, self.starts, self.centers, self.weights
        complete_rows(values, rows, *layout, self.mean, self.precision, out, covariance)

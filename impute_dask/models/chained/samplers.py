"""The ways in which a chain draws a number: from a donor, or from a normal distribution."""

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np

from impute_dask.models.chained.chain import (
    Chain,
    MatchingPool,
    Uniform,
    standard_normal,
    standardized,
)
from impute_dask.models.learners.regression import LinearRegression, normal_draws
from impute_dask.stats.data import Data
from impute_dask.table.batch import Batch
from impute_dask.threads import thread_map


class Sampler:
    max_passes: ClassVar[int] = 0
    """How often `refine` may read all rows."""

    def pool(
        self, predictions: np.ndarray, values: np.ndarray, ordinals: np.ndarray, counts: np.ndarray
    ) -> MatchingPool | None:
        """What an equation keeps of its rows, each of which the bootstrap drew `counts` times."""
        return None

    def refine(self, chain: Chain, data: Data) -> Chain:
        """Go on from a chain that was fitted on a sample."""
        return chain


@dataclass(frozen=True)
class Matching(Sampler):
    """Predictive mean matching: take the value of one of the donors with the nearest prediction."""

    donors: int = 5

    def pool(
        self, predictions: np.ndarray, values: np.ndarray, ordinals: np.ndarray, counts: np.ndarray
    ) -> MatchingPool | None:
        rows = np.repeat(np.arange(len(counts)), counts * ~np.isnan(predictions))
        predictions = predictions.astype(np.float32)
        rows = rows[np.argsort(predictions[rows], kind="stable")]
        pool = MatchingPool(predictions[rows], values[rows], ordinals[rows], self.donors)
        return pool if len(rows) else None


class NormalResiduals(Sampler):
    """Bayesian linear regression (Rubin, 1987): a drawn regression line, plus a normal residual."""

    max_passes = 3

    def refine(self, chain: Chain, data: Data) -> Chain:
        """Sweep all rows, so that the regressions are as precise as all rows allow."""
        features = chain.joint.features
        summaries = data.summaries(features.names)
        incomplete = [j for j in chain.equations if summaries[features[j].name].missing]
        numeric = [j for j in incomplete if features[j].levels is None]
        passes = 0 if not numeric else self.max_passes if len(incomplete) > 1 else 1
        for done in range(1, passes + 1):
            chunk = partial(_gram_matrices, chain, numeric, data.seed, chain.sweeps + done)
            grams = data.reduce(chunk, _sum_each, features.names)
            equations, rng = dict(chain.equations), np.random.default_rng([data.seed, done])
            for j, gram, scores in zip(numeric, grams[::2], grams[1::2], strict=True):
                levels = features.level_counts[equations[j].inputs]
                regression = LinearRegression.solve(gram, levels, normal_draws(scores, rng))
                equations[j] = replace(equations[j], model=regression)
            chain = replace(chain, equations=equations, passes=done)
        return chain


def uniform_by_ordinal(ordinals: np.ndarray, seed: int, stage: object) -> Uniform:
    rows = replace(Batch.of({}, ordinals), seed=seed)
    return lambda at, *purpose, sweep=-1: rows.uniform(at, stage, sweep, *purpose)


def bootstrap_noise(ordinals: np.ndarray, seed: int, sweep: int) -> np.ndarray:
    """A standard normal multiplier for each row, as in the multiplier bootstrap.

    Half of its variance lasts through the chain, and half is the sweep's. With none lasting, two
    columns' equations would err too independently, and intervals would be too narrow; with all,
    errors would pile up. Half and half gives the slope between two columns the variance that it
    has under a joint model.
    """
    # The text seeds the stream, so another would change every draw.
    uniform, rows = uniform_by_ordinal(ordinals, seed, "luck"), np.arange(len(ordinals))
    lasting, fresh = (standard_normal(partial(uniform, rows, sweep=s)) for s in (-1, sweep))
    return (lasting + fresh) / np.sqrt(2)


def _gram_matrices(
    chain: Chain, numeric: list[int], seed: int, sweep: int, batch: Batch
) -> list[np.ndarray]:
    """For each regression, the Gram matrix of its terms and then that of its scores."""
    features, matrix = chain.joint.features, chain.joint.features.matrix(batch)

    def of_block(block: slice) -> list[np.ndarray]:
        values, ordinals, grams = matrix[:, block].copy(), batch.ordinals[block], []
        uniform = uniform_by_ordinal(ordinals, seed, sweep)
        noise = bootstrap_noise(ordinals, seed, sweep)
        state = chain.complete(values, np.zeros(values.shape, bool), uniform)[0]
        for j in numeric:
            regression, at = chain.equations[j].model, np.flatnonzero(~np.isnan(values[j]))
            assert isinstance(regression, LinearRegression)
            inputs = standardized(features, chain.equations[j].inputs, state, at)
            terms = regression.terms(inputs, regression.levels, features[j].standard(values[j, at]))
            grams += [terms.T @ terms, regression.score_gram(terms, noise[at])]
        return grams

    return _sum_each(thread_map(of_block, chain.blocks(len(batch)) or [slice(0, 0)]))


def _sum_each(parts: list[list[np.ndarray]]) -> list[np.ndarray]:
    return [np.sum(grams, axis=0) for grams in zip(*parts, strict=True)]

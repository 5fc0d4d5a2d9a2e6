"""Gradient-boosted trees, by LightGBM (Ke et al., 2017). The hyperparameters are empirical."""

import zlib
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from impute_dask.models.learners.base import FittedLearner, TrainingSet, as_float32
from impute_dask.models.learners.regression import fit_regression, softmax
from impute_dask.table.stored import stored

_VALIDATE_EVERY = 5
_PATIENCE = 3
"""How many validations may pass without improvement."""
_MIN_IMPROVEMENT = 3e-4


class Examples(NamedTuple):
    inputs: np.ndarray
    """One row for each example, with NaN for a gap. Each split learns where a gap goes."""
    outcome: np.ndarray
    """A number, or the position of a class among the columns of `start`."""
    start: np.ndarray
    """The scores that the trees correct: one column for a number, log-probabilities for classes."""
    weights: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> "Examples":
        weights = None if self.weights is None else self.weights[rows]
        return Examples(self.inputs[rows], self.outcome[rows], self.start[rows], weights)


@stored("boosted-trees", "text")
class BoostedTrees:
    text: np.ndarray
    """LightGBM's own text format, deflated."""

    @classmethod
    def fit(
        cls,
        train: Examples,
        validation: Examples,
        categories: list[int],
        rounds: int,
        rate: float,
        seed: int,
        **overrides: Any,
    ) -> "BoostedTrees":
        """Grow at most so many rounds of trees, with early stopping on `validation`.

        `overrides` are LightGBM's own settings.
        """
        import lightgbm

        rows, classes = train.start.shape
        objectives = {1: {"objective": "l2"}, 2: {"objective": "binary"}}
        settings = {
            **objectives.get(classes, {"objective": "multiclass", "num_class": classes}),
            "learning_rate": rate,
            "num_leaves": int(np.clip(rows // (250 if classes == 1 else 500), 4, 48)),
            "min_data_in_leaf": int(np.clip(rows // 20, 2, 10)),
            "lambda_l2": 5.0,
            "feature_fraction": 0.6,
            "max_bin": 127 if rows > 4000 else 63,
            "min_data_per_group": 20,
            "seed": seed % 2**31,
            "num_threads": 1,
            "force_col_wise": True,
            "deterministic": True,
            "feature_pre_filter": False,
            "verbosity": -1,
            **overrides,
        }

        def dataset(examples: Examples, reference: Any = None) -> Any:
            inputs, outcome, start, weights = examples
            start = start[:, -1] - start[:, 0] * (classes - 1) if classes <= 2 else start
            return lightgbm.Dataset(
                inputs, outcome, reference, weights, init_score=start,
                categorical_feature=categories, params=settings,
            )  # fmt: skip

        booster = lightgbm.Booster(settings, dataset(train))
        booster.add_valid(dataset(validation, booster.train_set), "validation")
        best, best_loss = rounds, np.inf
        for done in range(1, rounds + 1):
            booster.update()
            if done % _VALIDATE_EVERY and done < rounds:
                continue
            if (loss := booster.eval_valid()[0][2]) < best_loss * (1 - _MIN_IMPROVEMENT):
                best, best_loss = done, loss
            elif done >= best + _PATIENCE * _VALIDATE_EVERY:
                break
        text = booster.model_to_string(num_iteration=best).encode()
        return cls(np.frombuffer(zlib.compress(text, 1), np.uint8))

    @cached_property
    def _booster(self) -> Any:
        import lightgbm

        return lightgbm.Booster(model_str=zlib.decompress(self.text.tobytes()).decode())

    def scores(self, inputs: np.ndarray, start: np.ndarray) -> np.ndarray:
        """The corrected `start`."""
        change = self._booster.predict(inputs, raw_score=True, num_threads=1)
        change = change.reshape(len(inputs), -1)
        return start + (change * [0, 1] if start.shape[1] == 2 else change)


@stored("corrected-regression", "regression trees")
class ResidualTrees(FittedLearner):
    """A regression, and boosted trees of its residuals."""

    regression: FittedLearner
    trees: BoostedTrees

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        scores = self.trees.scores(as_float32(inputs), _initial_scores(self.regression, inputs))
        return scores if scores.shape[1] == 1 else softmax(scores)


def fit_residual_trees(
    training: TrainingSet, rounds: int, rate: float
) -> tuple[FittedLearner, np.ndarray]:
    regression, guesses = fit_regression(training)
    train, validation = training.split()
    if train is validation:
        return regression, guesses
    start = _initial_scores(regression, training.inputs)
    examples = Examples(as_float32(training.inputs), training.outcome, start, training.counts)
    categories = np.flatnonzero(training.levels).tolist()
    trees = BoostedTrees.fit(
        examples.take(train), examples.take(validation), categories, rounds, rate, training.seed()
    )
    corrected = ResidualTrees(regression, trees)
    if not training.prefers(corrected, regression, validation):
        return regression, guesses
    return corrected, training.predictions(corrected, validation)


def _initial_scores(regression: FittedLearner, inputs: np.ndarray) -> np.ndarray:
    predictions = regression.predict(inputs)
    scores = predictions if predictions.shape[1] == 1 else np.log(predictions + 1e-6)
    return scores.astype(np.float32)

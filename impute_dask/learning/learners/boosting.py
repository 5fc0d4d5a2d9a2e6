"""Gradient-boosted trees, by LightGBM (Ke et al., 2017). Each split learns where a gap goes."""

import zlib
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from impute_dask.table.stored import stored

_CHECK_EVERY = 5
_PATIENCE = 3
"""How many checks may pass without progress."""
_PROGRESS = 3e-4


class Examples(NamedTuple):
    inputs: np.ndarray
    """One row for each example, with NaN for a gap."""
    outcome: np.ndarray
    """A number, or the position of a class among the columns of `start`."""
    start: np.ndarray
    """The scores that the trees correct: one column for a number, log-probabilities for classes."""
    weights: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> "Examples":
        weights = None if self.weights is None else self.weights[rows]
        return Examples(self.inputs[rows], self.outcome[rows], self.start[rows], weights)


@stored("boosted-trees")
class Boosted:
    text: np.ndarray
    """LightGBM's own text format, deflated."""

    @classmethod
    def fit(
        cls,
        train: Examples,
        check: Examples,
        categories: list[int],
        rounds: int,
        rate: float,
        seed: int,
    ) -> "Boosted":
        """Grow at most so many rounds of trees, until the `check` examples gain no more."""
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
        }

        def dataset(examples: Examples, reference: Any = None) -> Any:
            inputs, outcome, start, weights = examples
            start = start[:, -1] - start[:, 0] * (classes - 1) if classes <= 2 else start
            return lightgbm.Dataset(
                inputs, outcome, reference, weights, init_score=start,
                categorical_feature=categories, params=settings,
            )  # fmt: skip

        booster = lightgbm.Booster(settings, dataset(train))
        booster.add_valid(dataset(check, booster.train_set), "check")
        best, least = rounds, np.inf
        for done in range(1, rounds + 1):
            booster.update()
            if done % _CHECK_EVERY and done < rounds:
                continue
            if (loss := booster.eval_valid()[0][2]) < least * (1 - _PROGRESS):
                best, least = done, loss
            elif done >= best + _PATIENCE * _CHECK_EVERY:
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

"""Boosted trees as a learner of the chain, which is how they make draws."""

import numpy as np

from impute_dask.learning.chain.lesson import Lesson, Predictor, single
from impute_dask.learning.chain.regressions import regress
from impute_dask.learning.learners.boosting import Boosted, Examples
from impute_dask.learning.learners.logistic import softmax
from impute_dask.table.stored import stored


@stored("corrected-regression")
class Corrected(Predictor):
    """A regression, and trees that learn what it misses."""

    regression: Predictor
    trees: Boosted

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        scores = self.trees.scores(single(inputs), _start(self.regression, inputs))
        return scores if scores.shape[1] == 1 else softmax(scores)


def _start(regression: Predictor, inputs: np.ndarray) -> np.ndarray:
    found = regression.predict(inputs)
    return (found if found.shape[1] == 1 else np.log(found + 1e-6)).astype(np.float32)


def boost_trees(lesson: Lesson, rounds: int, rate: float) -> tuple[Predictor, np.ndarray]:
    regression, guesses = regress(lesson)
    train, check = lesson.split()
    if train is check:
        return regression, guesses
    start = _start(regression, lesson.inputs)
    examples = Examples(single(lesson.inputs), lesson.outcome, start, lesson.counts)
    categories = np.flatnonzero(lesson.levels).tolist()
    trees = Boosted.fit(
        examples.take(train), examples.take(check), categories, rounds, rate, lesson.seed()
    )
    corrected = Corrected(regression, trees)
    if not lesson.prefers(corrected, regression, check):
        return regression, guesses
    return corrected, guesses if lesson.classes else lesson.guesses(corrected, check)

import numpy as np
import pytest
from scipy import optimize, stats
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeRegressor

from impute_dask.models.chained.chain import MatchingPool
from impute_dask.models.learners import forest
from impute_dask.models.learners.base import TrainingSet
from impute_dask.models.learners.network import Network, fit_network
from impute_dask.models.learners.regression import fit_regression
from impute_dask.models.learners.voting import NaiveBayes, NeighboursClassifier
from impute_dask.models.stacking.column import best_weights


def training(inputs, outcome, bootstrap_noise=None, seed=0):
    return TrainingSet(
        inputs,
        np.zeros(inputs.shape[1], int),
        outcome,
        0,
        bootstrap_noise,
        np.random.default_rng(seed),
    )


def test_drawn_regressions_follow_the_posterior():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(20, 1)) + 1
    outcome = 2 * inputs[:, 0] + rng.normal(size=20)
    lines = [fit_regression(training(inputs, outcome, rng.normal(size=20)))[0] for _ in range(1500)]
    fit = stats.linregress(inputs[:, 0], outcome)
    squares = np.sum((outcome - fit.intercept - fit.slope * inputs[:, 0]) ** 2)
    slopes = [(line.slopes[1] - fit.slope) / (fit.stderr * np.sqrt(18 / 20)) for line in lines]
    assert stats.kstest(slopes, stats.t(20).cdf).pvalue > 0.01
    assert (
        stats.kstest([squares / line.noise**2 for line in lines], stats.chi2(20).cdf).pvalue > 0.01
    )


def test_matching_picks_evenly_among_the_nearest_donors_and_among_ties():
    rng = np.random.default_rng(0)
    guesses = np.sort(np.append(rng.normal(size=30), [9] * 20)).astype(np.float32)
    pool = MatchingPool(guesses, np.arange(50.0), np.arange(50), 5)
    for wanted in (-7, -0.3, 0.8, 9):
        chosen = pool.match(np.full(2000, wanted), lambda _: rng.random(2000)).values
        donors, counts = np.unique(chosen, return_counts=True)
        distances = np.abs(guesses - wanted)
        assert set(donors) == set(np.flatnonzero(distances <= np.sort(distances)[4]))
        assert stats.chisquare(counts).pvalue > 0.001


def test_a_tree_in_arrays_predicts_as_in_scikit_learn():
    inputs = np.random.default_rng(0).normal(size=(400, 5)).astype(np.float32)
    train, outcome = inputs[:200], inputs[:200, 0] * inputs[:200, 1]
    converted = forest._grow_tree(training(train, outcome), train, np.ones(200))
    reference = DecisionTreeRegressor(
        min_samples_split=4, max_features="sqrt", random_state=training(train, outcome).seed()
    )
    np.testing.assert_allclose(
        converted.predict(inputs)[:, 0], reference.fit(train, outcome).predict(inputs), atol=1e-6
    )


def test_voters_agree_with_scikit_learn():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=1600)
    inputs, new = rng.normal(size=(1600, 3)) + labels[:, None], rng.normal(1, 1, (50, 3))
    bayes = NaiveBayes.fit(inputs, labels, 3, np.zeros(3, bool)).predict(new)
    np.testing.assert_allclose(
        bayes, GaussianNB().fit(inputs, labels).predict_proba(new), atol=0.02
    )
    near = KNeighborsClassifier(20).fit(inputs, labels).predict_proba(new)
    np.testing.assert_allclose(NeighboursClassifier(inputs, labels, 3).predict(new), near)


def test_stacking_weights_are_the_constrained_least_squares():
    rng = np.random.default_rng(0)
    outcome, a, b = rng.normal(size=(3, 5000))
    members = np.stack([outcome + a, outcome + 2 * b, outcome + 3 * a])
    optimum = optimize.minimize(
        lambda w: np.mean((w @ members - outcome) ** 2),
        np.ones(3) / 3,
        bounds=[(0, 1)] * 3,
        constraints={"type": "eq", "fun": lambda w: w.sum() - 1},
    )
    assert best_weights(list(members[:, :, None]), outcome) == pytest.approx(optimum.x, abs=0.005)


def test_a_network_draws_only_where_it_clearly_beats_a_regression():
    rng = np.random.default_rng(0)
    x, noise, bootstrap_noise = rng.normal(size=(3, 600))
    for outcome, is_network in ((x + noise, False), (np.abs(x) + 0.1 * noise, True)):
        training = TrainingSet(x[:, None], np.zeros(1, int), outcome, 0, bootstrap_noise, rng)
        assert isinstance(fit_network(training, [16], 30)[0], Network) == is_network

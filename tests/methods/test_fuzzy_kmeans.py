import numpy as np
import pyarrow as pa

from impute_dask.models.fuzzy import Clusters
from tests.methods.matrices import as_table, matrix_of, with_holes


def planted():
    rng = np.random.default_rng(0)
    centres, labels = rng.normal(0, 5, (5, 10)), rng.integers(5, size=1500)
    return centres, labels, with_holes(centres[labels] + rng.normal(0, 0.3, (1500, 10)), 0.2)


def test_gaps_get_the_centre_of_their_planted_cluster(run):
    centres, labels, holed = planted()
    filled = matrix_of(run(as_table(holed), method="fuzzy_kmeans", clusters=5))
    assert np.quantile(np.abs(filled - centres[labels])[np.isnan(holed)], 0.99) < 0.08


def test_a_category_is_that_of_the_cluster(run):
    _, labels, holed = planted()
    kinds = np.array(list("abcde"))[labels]
    table = as_table(holed).append_column("kind", pa.array(kinds, mask=np.arange(1500) % 5 == 0))
    assert run(table, method="fuzzy_kmeans")["kind"] == list(kinds)


def test_a_column_that_the_others_say_nothing_of_gets_about_its_mean(run):
    """Clusters split on coin tosses, and then look sure of them."""
    holed = with_holes(np.random.default_rng(0).integers(2, size=(2000, 4)) * 1.0, 0.2)
    recipe = {"steps": [{"method": "fuzzy_kmeans", "fuzziness": 1.15}], "infer": False}
    filled = matrix_of(run(as_table(holed), recipe=recipe))
    assert np.abs(filled - 0.5)[np.isnan(holed)].mean() < 0.05


def test_the_centres_meet_the_equations_of_partial_distances():
    holed, m = planted()[2][:200], 2.0
    found = Clusters.fit(holed.T, np.ones(10, bool), 3, m, 1000, 1e-12, 0).centres
    squares = np.nanmean((holed[:, None] - found) ** 2, axis=2)
    memberships = 1 / ((squares[:, :, None] / squares[:, None]) ** (1 / (m - 1))).sum(axis=2)
    weights = memberships.T**m
    np.testing.assert_allclose(found, weights @ np.nan_to_num(holed) / (weights @ ~np.isnan(holed)))


def test_a_cluster_pulls_in_proportion_to_its_size():
    """A point that lacks the only axis on which two clusters differ gets the overall mean."""
    points = np.array([[0.0] * 100, [0.0] * 99 + [1000]])
    clusters = Clusters.fit(points, np.ones(2, bool), 2, 2.0, 100, 1e-9, 0)
    np.testing.assert_allclose(sorted(clusters.centres[:, 1]), [0, 1000], atol=1e-6)
    np.testing.assert_allclose(clusters.complete(np.array([[0], [np.nan]])), [[0], [10]], atol=1e-4)

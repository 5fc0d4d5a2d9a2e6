import numpy as np

from impute_dask.models.masking import AtRandom, ByPatterns, WithCompanions
from impute_dask.models.validation import HiddenCells


def test_patterns_hide_together_what_goes_missing_together():
    observed = np.ones((3, 1000), bool)
    observed[:2, :200] = False
    hidden = ByPatterns(0.1)(observed, np.random.default_rng(0))
    assert hidden[0].any()
    assert (hidden[0] == hidden[1]).all()
    assert not (hidden & ~observed).any() | hidden[2].any()


def test_a_feature_is_hidden_with_its_companions_and_no_other():
    rng = np.random.default_rng(0)
    is_gap = rng.random((3, 1000)) < 0.05
    is_gap[1] = is_gap[0]
    hidden = WithCompanions.of(is_gap, 0)(~is_gap, rng)
    assert (hidden[:2] == ~is_gap[0]).all()
    assert not hidden[2].any()


def test_the_order_of_the_random_stream_transposes_the_mask():
    observed = np.ones((3, 50), bool)
    by_row = AtRandom(0.5, "F")(observed, np.random.default_rng(0))
    assert (AtRandom(0.5)(observed.T, np.random.default_rng(0)) == by_row.T).all()


def test_hidden_cells_take_any_masking_and_hide_all_axes_of_a_feature():
    def second_feature(observed, rng):
        return observed & np.array([[False], [True]])

    points = np.random.default_rng(0).normal(size=(3, 100))
    cells = HiddenCells(points, np.array([0, 1, 1]), 0, second_feature)
    assert (np.isnan(cells.masked).mean(axis=1) == [0, 1, 1]).all()

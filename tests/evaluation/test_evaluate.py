import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import impute_dask as imp
from impute_dask.evaluation.evaluate import score
from impute_dask.testing import tables
from tests.support import command, write


@pytest.fixture
def related(tmp_path):
    """y is x plus noise of half its variance, and `noise` is related to nothing."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=6000)
    columns = {"x": x, "y": 0.8 * x + 0.6 * rng.normal(size=6000), "noise": rng.normal(size=6000)}
    return write(tmp_path / "a.parquet", columns)


def test_scores_follow_their_closed_forms(related):
    result = imp.evaluate(related, ["mean", "mice"], share=0.1)
    mice, mean = result.columns["y"]
    assert (mice["method"], mean["method"]) == ("mice", "mean")
    # A tenth of the time x is hidden too, and then nothing of y can be told.
    assert mice["relative_error"] == pytest.approx((0.9 * 0.36 + 0.1) ** 0.5, abs=0.05)
    assert mice["variance_kept"] == pytest.approx(0.9 * 0.64, abs=0.07)
    assert (mean["relative_error"], mean["variance_kept"]) == pytest.approx((1, 0))
    assert mean["distance"] == pytest.approx((2 / np.pi) ** 0.5, abs=0.03)


def test_hidden_cells_never_reach_a_fit(related):
    # The nearest donor of a row that was fitted on would be that row itself.
    (knn,) = imp.evaluate(related, [{"method": "knn", "k": 1, "search": "exact"}]).columns["noise"]
    assert knn["relative_error"] == pytest.approx(2**0.5, abs=0.15)


def test_class_scores():
    truth, fills = pa.array(list("aabb")), pa.array(["a", "b", "b", None])
    assert score(truth, fills, pa.array(list("bba")), is_numeric=False) == {
        "error": 0.25,
        "relative_error": 0.5,
        "variance_kept": 0.75,
        "distance": 0.25,
        "filled": 0.75,
    }


@pytest.mark.parametrize("downstream", ["boost", "vote"])
def test_a_downstream_model_compares_methods_dropping_and_no_imputation(tmp_path, downstream):
    source = tables.write(tables.mixed_table(400), tmp_path / "in" / "day=1")
    result = imp.evaluate(
        source.parent, ["mean", "locf"], target="label", downstream=downstream, hide="patterns"
    )
    scores = {row["method"]: row for row in result.downstream["scores"]}
    assert set(scores) == {"mean", "locf", "drop rows", "no imputation"}
    assert 0.7 < scores["mean"]["balanced_accuracy"] < 0.97
    assert set(result.columns) == set(tables.FILLABLE)


def test_the_label_does_not_leak_through_the_fills(tmp_path):
    rng = np.random.default_rng(0)
    label = rng.normal(size=600)
    columns = {
        "twin": pa.array(label, mask=rng.random(600) < 0.8),
        "z": rng.normal(size=600),
        "label": label,
    }
    result = imp.evaluate(write(tmp_path / "a.parquet", columns), ["mice"], target="label")
    assert max(row["r2"] for row in result.downstream["scores"]) < 0.3


def test_the_command_ranks_methods_and_recipes(related, tmp_path):
    (recipe := tmp_path / "r.yaml").write_text("steps: [median]")
    arguments = (
        "evaluate",
        related,
        "--method",
        "knn:k=30,weights=distance",
        "--recipe",
        recipe,
        "--rows",
        1000,
    )
    ranking = json.loads(command(*arguments, "--json").stdout)["ranking"]
    assert [row["method"] for row in ranking] == ["knn:k=30,weights=distance", str(recipe)]
    assert "relative error" in command(*arguments).stdout


def test_a_frame_is_ranked_on_the_columns_that_need_filling(related):
    frame = pq.read_table(related).to_pandas()
    frame.loc[::10, "noise"] = np.nan
    result = imp.evaluate(frame, ["mice"], rows=2000)
    assert result.ranked_on == ["noise"]
    assert result.ranking[0]["relative_error"] == pytest.approx(1, abs=0.03)
    assert result.columns["y"][0]["relative_error"] < 0.75


def test_the_distance_of_one_hidden_cell_is_in_standard_deviations():
    result = score(
        pa.array([3000.0]), pa.array([2000.0]), pa.array([1000.0, None]), is_numeric=True
    )
    assert result["distance"] == 1

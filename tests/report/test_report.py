from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pytest

import impute_dask as imp
from impute_dask.pipeline import run as pipeline
from impute_dask.report import summary
from impute_dask.report.advice import concerns
from tests.support import write


def table(rows, seed=0, share=0.3):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=rows)
    return {
        "x": x,
        "y": pa.array(x + rng.normal(size=rows) / 2, mask=rng.random(rows) < share),
        "kind": pa.array(rng.choice(["a", "b"], rows, p=[0.7, 0.3]), mask=rng.random(rows) < 0.1),
    }


def messages(result):
    return " ".join(concern.message for concern in concerns(result.manifest))


@pytest.mark.parametrize("method", ["mean", "mice"])
def test_effects_on_a_small_table_are_exact(run, method):
    columns = table(2_000)
    ran = run(columns, method=method)
    before, after = pa.table(columns).to_pandas(), ran.table.to_pandas()
    effects = ran.result.manifest["effects"]
    y, kind = effects["columns"]["y"], effects["columns"]["kind"]
    assert y["variance_kept"] == pytest.approx(after.y.var(ddof=0) / before.y.var(ddof=0), abs=1e-4)
    [(a, b, *moved)] = effects["correlations"]
    assert moved == pytest.approx([before[a].corr(before[b]), after[a].corr(after[b])], abs=1e-4)
    edges = [-np.inf, *(y["start"] + y["step"] * np.arange(1, len(y["filled"]))), np.inf]
    for shares, values in (
        (y["observed"], before.y.dropna()),
        (y["filled"], after.y[before.y.isna()]),
    ):
        assert shares == pytest.approx(np.histogram(values, edges)[0] / len(values), abs=1e-4)
    expected = before.kind.value_counts(normalize=True)[kind["levels"]].tolist()
    assert kind["observed"] == pytest.approx(expected, abs=1e-4)
    assert ("Filling narrowed 'y'" in messages(ran.result)) == (method == "mean")


def test_many_unequal_files_are_sampled_in_proportion(run):
    files = [
        table(4_000 if i % 10 == 0 else 40, i, 0.5 if i % 10 == 0 else 0.05) for i in range(90)
    ]
    result = run(*files, method="mean").result
    effects = result.manifest["effects"]
    assert effects["rows"] < 5_000
    observed = 1 - result.columns["y"]["filled"] / result.counts["rows_in"]
    assert effects["columns"]["y"]["variance_kept"] == pytest.approx(observed, abs=0.03)


def test_every_kind_of_run_publishes_its_report(tmp_path, monkeypatch):
    source, output = tmp_path / "in", tmp_path / "out"

    def check(result, rows):
        assert result.manifest["effects"]["rows"] == rows
        assert result.manifest["run"] in Path(result.report).read_text()
        assert "report.html" in result.manifest["other_files"]
        assert imp.verify(result.output).ok

    write(source / "day=1" / "0.parquet", table(300))
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "publish", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            imp.run(source, output, method="mean")
    resumed = imp.run(source, output, method="mean")
    assert resumed.manifest["files"][0]["run"] != resumed.manifest["run"]
    check(resumed, 300)
    write(source / "day=2" / "0.parquet", table(200, 1))
    check(imp.run(source, output, incremental=True), 200)
    check(imp.reprocess(source, output, "day=1", "day=1"), 300)
    check(imp.run(source, tmp_path / "other", model=output), 500)

    write(source / "day=3" / "0.parquet", table(200, 2, share=1))
    with pytest.raises(imp.CheckError) as failure:
        imp.run(source, output, incremental=True)
    assert "--accept day=3" in Path(failure.value.result.report).read_text()
    assert failure.value.result.manifest["effects"]["rows"] == 0


def test_fallbacks_extrapolation_and_gaps_that_are_left_are_reported(run):
    state = np.repeat(["CA", "TX"], 200)
    columns = {"state": state, "age": pa.array(np.arange(400.0), mask=state == "TX")}
    assert "200 gaps (100% of all) left in 'age'" in messages(run(columns, method="mean").result)
    named = messages(run(columns, method="mean", columns=["age"], by=["state"]).result)
    assert "200 fills were extrapolated" in named
    assert "200 fills were made by a fallback" in named


def test_an_inflated_category_is_reported(run):
    even = ["a", "b"] * 50
    columns = {"much": even + [None] * 30, "little": sorted(even) + even[:29] + [None]}
    assert "grew by over 5 points in 'much'." in messages(run(columns, method="mode").result)


@pytest.mark.parametrize("method", ["mice", "soft_impute"])
def test_too_few_sweeps_are_a_warning(run, method):
    result = run(table(300), method=method, sweeps=1, tolerance=1e-9).result
    [concern] = [c for c in concerns(result.manifest) if "did not converge" in c.message]
    assert concern.level == "warning"


def test_no_single_value_shows(run):
    columns = {
        "salary": [*np.linspace(1_000, 2_000, 98), 987_654.25, None],
        "illness": ["cold"] * 98 + ["rare disease", None],
        "name": [*(f"person {i}" for i in range(99)), None],
    }
    result = run(columns, method="mean", columns=list(columns)).result
    page = Path(result.report).read_text() + str(result.manifest["effects"])
    assert "cold" in page
    assert [s for s in ("987654", "987,654", "rare disease", "person ") if s in page] == []


@pytest.mark.parametrize(
    "values",
    [
        [5, 5, None],
        [0.0, None],
        [1e308, -1e308, np.inf, None],
        [1e-320, 2e-320, None],
        [2**62, 2**62 + 1, None],
    ],
)
def test_extreme_values_are_drawn_without_nan(run, values):
    result = run({"x": values, "y": values}, method="mean").result
    assert result.counts["filled"] == 2
    assert not any("nan" in svg for _, svg in result.pictures())


def test_pictures_stand_alone(run):
    name = "<b>&\x01"
    pictures = run(*({name: table(100, i)["y"]} for i in range(2)), method="mean").result.pictures()
    assert len(pictures) == 4
    for _, svg in pictures:
        root = ElementTree.fromstring(svg)
        assert root.tag == "{http://www.w3.org/2000/svg}svg"
        assert "<b>&\ufffd" in list(root.itertext())


def test_wide_tables_have_small_pages(run):
    rng = np.random.default_rng(0)
    ran = run(
        {f"c{j}": pa.array(rng.random(40), mask=rng.random(40) < 0.2) for j in range(600)},
        method="mean",
    )
    assert Path(ran.result.report).stat().st_size < 150_000
    assert len(imp.profile(ran.source).html()) < 150_000


def test_a_step_is_scored_only_on_the_columns_that_it_filled(run):
    steps = [{"method": "mean", "columns": ["a"]}, "mice"]
    rng = np.random.default_rng(0)
    columns = {name: pa.array(rng.normal(size=400), mask=rng.random(400) < 0.1) for name in "ab"}
    manifest = run(columns, recipe={"steps": steps}).result.manifest
    assert [(row["column"], row["step"]) for row in summary.held_out(manifest).records()] == [
        ("b", 2)
    ]


def test_a_column_name_inside_a_reason_is_not_taken_for_a_remark(run):
    columns = {"x": [1.0, None], "none": pa.array([None, None], "f8"), "clipped": [2.0, 3.0]}
    step = {"method": "copy", "columns": ["x"], "from": ["none", "clipped"]}
    reported = messages(run(columns, recipe={"steps": [step]}).result)
    assert "1 fill was made by a fallback" in reported
    assert "clipped to" not in reported

from collections import Counter
from datetime import datetime
from decimal import Decimal
from uuid import UUID

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from imblearn.over_sampling import SMOTE, RandomOverSampler
from imblearn.under_sampling import RandomUnderSampler
from scipy import stats
from sklearn.neighbors import NearestNeighbors

import impute_dask as imp
from impute_dask.auditing import records as audit
from impute_dask.errors import InputError
from impute_dask.io import rewriter
from impute_dask.methods.protocol import rebalancing
from impute_dask.stats.classes import Classes, permuted
from impute_dask.table.batch import Batch
from impute_dask.testing import tables
from tests.support import write

_ = None
PEERS = {"oversample": RandomOverSampler, "undersample": RandomUnderSampler, "smote": SMOTE}


def recipe(method, key=(), before=(), **options):
    return {"key": key, "target": "label", "steps": [*before, {"method": method, **options}]}


def blobs(*sizes):
    rng = np.random.default_rng(0)
    labels = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    points = rng.normal(size=(len(labels), 3)) * [1, 2, 3] + labels[:, None]
    return pa.table([*points.T.copy(), labels], [*"abc", "label"]), points, labels


@pytest.mark.parametrize("method", PEERS)
@pytest.mark.parametrize(("sizes", "ratio"), [((500, 77, 130), 1), ((500, 77), 0.33)])
def test_class_counts_are_those_of_imbalanced_learn(run, method, sizes, ratio):
    table, points, labels = blobs(*sizes)
    peer = PEERS[method](sampling_strategy="auto" if ratio == 1 else ratio)
    ran = run(table[:100], table[100:], recipe=recipe(method, ratio=ratio))
    expected = Counter(peer.fit_resample(points, labels)[1])
    assert Counter(ran["label"]) == expected
    reported = ran.result.manifest["steps"][0]["classes"]
    assert {int(label): counts["after"] for label, counts in reported.items()} == expected


def test_more_rows_of_a_class_than_were_counted_are_refused():
    classes = Classes("label", pa.array([7]), np.array([3]))
    batch = Batch.of({"label": pa.array([7, 7])}, np.arange(2))
    with pytest.raises(InputError, match="changed during the run"):
        classes.random_ranks(batch, np.array([2]), np.array([True]))


def test_smote_rows_lie_between_a_row_and_one_of_its_nearest_classmates(run):
    table, points, labels = blobs(1500, 60, 300)
    ran = run(table, recipe=recipe("smote", scale=False))
    records = sorted(ran.audit(action="added_row"), key=lambda record: record["row"])
    parent, partner = np.array([[d["row"] for d in r["donors"]] for r in records]).T
    new = np.column_stack([ran[name] for name in "abc"])[len(table) :]
    assert ran["label"][len(table) :] == list(labels[parent]) == list(labels[partner])
    assert [list(r["cells"].values()) for r in records] == new.tolist()

    shares = (new - points[parent]) / (points[partner] - points[parent])
    np.testing.assert_allclose(shares, shares[:, [0, 0, 0]], atol=1e-9)
    assert stats.kstest(shares[:, 0], "uniform").pvalue > 0.001
    for label in (1, 2):
        rows, own = np.flatnonzero(labels == label), labels[parent] == label
        nearest = rows[NearestNeighbors(n_neighbors=5).fit(points[rows]).kneighbors()[1]]
        hits = nearest[np.searchsorted(rows, parent[own])] == partner[own, None]
        assert hits.any(axis=1).all()
        assert stats.chisquare(hits.sum(axis=0)).pvalue > 0.001

    theirs, their_labels = SMOTE(random_state=0).fit_resample(points, labels)
    theirs = theirs[len(table) :][their_labels[len(table) :] == 1]
    np.testing.assert_allclose(new[labels[parent] == 1].std(axis=0), theirs.std(axis=0), rtol=0.06)


def test_smote_keeps_a_category_that_only_the_minority_has(run):
    table = {"x": [1.0] * 12, "kind": ["usual"] * 9 + ["own"] * 3, "label": [0] * 9 + [1] * 3}
    ran = run(table, recipe=recipe("smote"))
    assert (ran["kind"][12:], ran["x"][12:]) == (["own"] * 6, [1] * 6)


def test_smote_gives_a_category_the_vote_of_the_neighbours(run):
    table = {"x": np.arange(16.0), "kind": ["b"] * 13 + ["a"] * 3, "label": [0] * 12 + [1] * 4}
    assert run(table, recipe=recipe("smote"))["kind"][16:] == ["a"] * 8


def test_smote_copies_a_class_of_one_row(run):
    ran = run({"x": [1, 2, 3, 2**53 + 1], "label": [0, 0, 0, 1]}, recipe=recipe("smote"))
    assert ran["x"][4:] == [2**53 + 1] * 2


def test_smote_leaves_a_gap_as_it_stands_in_the_parent(run):
    schema = pa.schema([pa.field(n, pa.float64(), False) for n in "xyz"] + [("label", pa.int8())])
    cells = [[1] * 6 + [2, 4], [1] * 6 + [np.nan, 5], [1] * 6 + [-999, np.inf], [0] * 6 + [1, 1]]
    ran = run(pa.table(cells, schema), recipe=recipe("smote") | {"missing_values": {"z": -999}})
    assert all(2 < x < 4 for x in ran["x"][8:])
    np.testing.assert_array_equal(ran["y"][8:], [np.nan, np.nan, 5, 5])
    assert ran["z"][8:] == [-999, -999, np.inf, np.inf]
    (last, *_others) = (r for r in ran.audit(action="added_row") if r["row"] == 7)
    assert last["cells"]["z"] is None


def test_smote_leaves_a_gap_in_a_column_with_bounds(run):
    table = {"x": [1.0, 2.0, 3.0, 4.0, _], "y": [1, 2, 3, 4, 5], "label": [0, 0, 0, 0, 1]}
    assert run(table, recipe=recipe("smote") | {"columns": {"x": {"min": 1}}})["x"][5:] == [_] * 3


@pytest.mark.parametrize("method", PEERS)
@pytest.mark.parametrize("group_rows", [50, 10_000])
def test_huge_files_with_nested_columns_and_earlier_steps(
    run, tmp_path, tiny_splits, monkeypatch, method, group_rows
):
    monkeypatch.setattr(rewriter, "_ADDED_CELLS_AT_ONCE", 1500)
    monkeypatch.setattr(audit, "_ENTRIES_AT_ONCE", 200)
    table = tables.mixed_table(1500)
    nested = pa.StructArray.from_arrays([table["tags"].chunk(0), table["x"].chunk(0)], ["t", "x"])
    table = table.append_column("nested", nested)
    table = table.append_column("level", table["colour"].dictionary_encode())
    for i, part in enumerate((table[:1100], table[:0], table[1100:])):
        write(tmp_path / f"in/shard={i}/part.parquet", part, row_group_size=group_rows)
    before = [
        {"method": "drop_columns", "columns": ["z"]},
        {"method": "drop_rows", "columns": ["flag"]},
        {"method": "median", "columns": ["y", "price"], "indicator": True},
    ]
    ran = run(tmp_path / "in", recipe=recipe(method, "id", before))

    assert len(set(Counter(ran["label"]).values())) == 1
    assert len(set(ran["id"])) == len(ran.table)
    assert ran.table["y"].null_count == 0
    tables.assert_audit_is_the_difference(ran.source, ran.output)
    assert imp.verify(ran.output).problems == []
    imp.restore(ran.output, tmp_path / "back")
    assert repr(tables.read(tmp_path / "back").to_pylist()) == repr(table.to_pylist())
    read = duckdb.sql(f"select id, tags from '{ran.result.data}/*/*.parquet'").fetchall()
    assert read == list(zip(ran["id"], ran["tags"], strict=True))

    # Each added row is its parent as it was written, but for the cells that the audit gives.
    rows, added = {row["id"]: row for row in ran.table.to_pylist()}, ran.audit(action="added_row")
    assert len(added) == sum(key < 0 for key in rows)
    for record in added:
        parent = rows[record["row"] + 1100 * record["file"].startswith("shard=2")]
        cells = record.get("cells", {}) | record["key"]
        assert "shard" not in cells
        for name, value in rows[cells["id"]].items():
            if cells.get(name) is None:
                assert repr(value) == repr(parent[name])
            else:
                assert value == cells[name]
    for file in tables.files(ran.result.data).values():
        is_added = [key < 0 for key in file["id"].to_pylist()]
        assert is_added == sorted(is_added)


@pytest.mark.parametrize(
    "key",
    [
        pa.array([0, 1, 2, 3], pa.uint8()),
        pa.array([-128, 0, 1, 100], pa.int8()),
        pa.array([0, 1, 2, 2**63], pa.uint64()),
        pa.array([-0.5, 1.0, 2.0, 3.0]),
        pa.array([Decimal(f"{i}.5") for i in range(4)]),
        pa.array([datetime(2026, 1, day) for day in range(1, 5)]),
        pa.array(list("abcd")).dictionary_encode(),
        pa.array([b"a", b"b", b"c", b"d"]),
        pa.array([UUID(int=i).bytes for i in range(4)], pa.uuid()),
    ],
    ids=lambda key: str(key.type)[:10],
)
def test_added_rows_get_keys_of_their_own(run, key):
    first = run({"k": key, "label": [0, 0, 0, 1]}, recipe=recipe("oversample", "k"))
    relabelled = first.table.set_column(1, "label", pa.array([0, 0, 0, 0, 0, 1]))
    if key.type not in (pa.int8(), pa.uint8(), pa.uint64()):
        assert len(set(run(relabelled, recipe=recipe("oversample", "k"))["k"])) == 10
    assert len(set(first["k"])) == 6


def test_a_key_is_renewed_in_the_file_and_not_in_its_path(run, tmp_path):
    for day in (1, 2):
        write(tmp_path / f"in/day={day}/p.parquet", {"n": [1, 2, 3], "label": [0, 0, 1]})
    ran = run(tmp_path / "in", recipe=recipe("oversample", ["n", "day"]))
    assert sorted(ran["n"])[:2] == [-2, -1]


def test_a_key_without_room_is_refused(run):
    table = {"k": pa.array([-128, 0, 127], pa.int8()), "label": [0, 0, 1]}
    with pytest.raises(InputError, match="no room"):
        run(table, recipe=recipe("oversample", "k"))


@pytest.mark.parametrize("method", PEERS)
def test_the_label_may_be_a_partition_or_missing(run, tmp_path, method):
    for label, rows in (("a", 6), ("b", 2), ("__HIVE_DEFAULT_PARTITION__", 9)):
        write(tmp_path / f"in/label={label}/p.parquet", {"x": np.arange(rows) * 1.0})
    ran = run(tmp_path / "in", recipe=recipe(method))
    size = 2 if method == "undersample" else 6
    assert [len(file) for file in tables.files(ran.result.data).values()] == [9, size, size]


def test_mistakes_are_refused(run, monkeypatch):
    table = {"x": np.arange(2100.0), "label": [0] * 2099 + [1]}
    with pytest.raises(InputError, match="needs a label"):
        run(table, method="smote")
    with pytest.raises(InputError, match="over 2,000 values"):
        run(table, method="oversample", target="x")
    with pytest.raises(InputError, match="Remove `where`"):
        run(table, recipe=recipe("undersample", where={"x": 1}))
    monkeypatch.setattr(rebalancing, "MAX_ADDED_CELLS", 1000)
    with pytest.raises(InputError, match="would add 2,098 rows"):
        run(table, recipe=recipe("oversample"))


@pytest.mark.parametrize("size", [1, 2, 5, 64, 1000])
def test_lots_are_a_permutation(size):
    assert sorted(permuted(np.arange(size), size, 7)) == list(range(size))


def test_every_row_is_as_likely_to_get_each_lot():
    random_ranks = np.array([permuted(np.arange(12), 12, seed) for seed in range(600)])
    counts = (random_ranks[:, :, None] == np.arange(12)).sum(axis=0)
    assert stats.chisquare(counts.ravel(), ddof=22).pvalue > 0.001

"""Datasets as other tools leave them."""

import datetime
from decimal import Decimal

import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow.parquet import encryption

import impute_dask as imp
from impute_dask.testing import tables
from tests.support import snapshot, write

TOWNS = ["New York", "New York", "a/b=c%", "a/b=c%", "00123", "00123", None, None]
FRAME = {"town": TOWNS, "n": list(range(8)), "x": [1.0, None, 2.0, None, 3.0, None, 4.0, None]}


def by_duckdb(folder):
    connection = duckdb.connect()
    connection.register("t", pa.table(FRAME))
    connection.sql(f"COPY t TO '{folder}' (FORMAT parquet, PARTITION_BY (town))")


WRITERS = {
    "duckdb": by_duckdb,
    "polars": lambda folder: pl.DataFrame(FRAME).write_parquet(folder, partition_by="town"),
    "pandas": lambda folder: pd.DataFrame(FRAME).to_parquet(folder, partition_cols=["town"]),
    "dask": lambda folder: dd.from_pandas(pd.DataFrame(FRAME), 3).to_parquet(
        folder, write_metadata_file=True
    ),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_partitions_of_each_writer_are_groups_and_keep_their_paths(run, tmp_path, writer):
    WRITERS[writer](tmp_path / "in")
    ran = run(tmp_path / "in", method="mean", by="town", columns="x")
    assert ran.table.sort_by("n")["x"].to_pylist() == [1, 1, 2, 2, 3, 3, 4, 4]
    assert list(tables.files(ran.result.data)) == list(tables.files(tmp_path / "in"))
    named = run(
        tmp_path / "in",
        method="constant",
        columns="x",
        value=9,
        where={"town": ["00123", "a/b=c%"]},
    )
    assert named.table.sort_by("n")["x"].to_pylist() == [1, None, 2, 9, 3, 9, 4, None]


def test_side_files_are_skipped_and_files_without_an_extension_are_read(tmp_path):
    root = tmp_path / "in"
    for path, x in (
        ("_k=1/000000_0", 1.0),
        ("_k=2/part-0.c000.snappy.PARQUET", None),
        ("_k=10/b.parq", 3.0),
    ):
        write(root / path, {"x": pa.array([x], pa.float64())})
    write(root / "_temporary/0/part.parquet", {"x": [99.0]})
    write(root / ".hive-staging/part.parquet", {"x": [99.0]})
    for name, content in (
        ("_SUCCESS", ""),
        ("_k=1/.000000_0.crc", "crc"),
        ("README.md", "#"),
        ("_k=1/000001_0", ""),
        ("_metadata", "PAR1"),
    ):
        (root / name).write_text(content)
    result = imp.run(root, tmp_path / "out", method="mean")
    assert list(snapshot(result.data).keys() - {"_k=1/000000_0", "_k=10/b.parq"}) == [
        "_k=2/part-0.c000.snappy.PARQUET"
    ]
    assert imp.audit(result.output)["value_float"].to_pylist() == [2]
    assert "'README.md', '_k=1/000001_0'" in result.manifest["notes"][0]


def test_a_glob_a_linked_folder_and_a_name_like_a_glob(tmp_path):
    write(tmp_path / "in/day=1/a.parquet", {"x": [1, None]})
    write(tmp_path / "in/day=2/a.parquet", {"x": [100]})
    write(tmp_path / "relocated[1]/a.parquet", {"x": [5, None]})
    (tmp_path / "in/day=3").symlink_to(tmp_path / "relocated[1]")
    for i, (source, fills) in enumerate(
        [("in/day=[13]", [3, 3]), ("in/**/*.parquet", [35, 35]), ("relocated[1]", [5])]
    ):
        imp.run(f"{tmp_path}/{source}", tmp_path / f"out{i}", method="mean")
        assert imp.audit(tmp_path / f"out{i}")["value_int"].to_pylist() == fills


def test_one_partition_alone_still_has_its_key(run, tmp_path):
    write(tmp_path / "in/k=a/f.parquet", {"x": [1, None]})
    write(tmp_path / "in/k=b/f.parquet", {"x": [9, None]})
    model = run(tmp_path / "in", method="mean", by="k").result.model
    assert run(tmp_path / "in/k=b", model=model)["x"] == [9, 9]


def test_drifting_schemas_are_widened_to_one_and_restored_as_they_were(run, tmp_path):
    required = pa.schema(
        [
            pa.field("n", pa.int16(), False),
            ("f", pa.float32()),
            ("s", pa.large_string()),
            ("d", pa.decimal128(4, 1)),
        ]
    )
    old = pa.table([[1, 3], [0.5, None], ["a", None], [Decimal("1.5"), None]], schema=required)
    old = old.append_column("deep", pa.array([{"a": 1}, None])).append_column("blank", pa.nulls(2))
    new = {
        "added": [7.0, 9.0],
        "s": pa.array(["a", "b"]).dictionary_encode(),
        "f": [0.1, 0.9],
        "n": [2**40, None],
        "d": pa.array([Decimal("100.25"), None], pa.decimal128(5, 2)),
        "deep": [{"a": 2, "b": "x"}, {"a": 3, "b": None}],
        "blank": ["z", "z"],
        "list": [[1], []],
        "at": [datetime.datetime(2026, 1, 1), None],
    }
    ran = run(old, new, old[:0], method="median")
    assert len({str(table.schema) for table in tables.files(ran.result.data).values()}) == 1
    assert ran.table.to_pydict() == {
        "n": [1, 3, 2**40, 3],
        "f": [0.5, 0.5, 0.1, 0.9],
        "s": ["a", "a", "a", "b"],
        "d": [Decimal(text) for text in ("1.5", "50.88", "100.25", "50.88")],
        "deep": [{"a": 1, "b": None}, None, *new["deep"]],
        "blank": ["z"] * 4,
        "added": [8, 8, 7, 9],
        "list": [None, None, [1], []],
        "at": [None, None, *new["at"]],
    }
    assert duckdb.sql(
        f"SELECT sum(n), sum(added) FROM '{ran.result.data}/*.parquet'"
    ).fetchall() == [(2**40 + 7, 32)]
    assert {record["was"] for record in ran.audit(column="added")} == {"absent"}
    assert ran.result.manifest["widened_columns"]["f"] == "double"
    assert imp.verify(ran.output).problems == []
    imp.restore(ran.output, tmp_path / "back")
    assert tables.files(tmp_path / "back") == tables.files(ran.source)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"x": [1]}, {"x": ["a"]}, r"'x' is string in .*part-1\.parquet but int64 in .*part-0"),
        ({"x": [2**53 + 1]}, {"x": [0.5]}, r"'x' is int64 in .*part-0\.parquet.*lose data"),
        ({"x": [Decimal("0.1")]}, {"x": [0.5]}, "no type holds both"),
        (
            {"x": [datetime.datetime(2026, 1, 1)]},
            {"x": [datetime.datetime(2026, 1, 1, tzinfo=datetime.UTC)]},
            "no type holds both",
        ),
        (
            {"x": pa.array([datetime.datetime(9999, 1, 1)])},
            {"x": pa.array([1], pa.timestamp("ns"))},
            "lose data",
        ),
        ({"Age": [1]}, {"age": [2]}, "'Age' where .* has 'age'"),
        (pa.table([[1], [2]], ["x", "x"]), {"x": [1]}, "several columns named 'x'"),
    ],
)
def test_what_cannot_be_reconciled_is_refused_by_name(run, tmp_path, first, second, message):
    with pytest.raises(imp.InputError, match=message):
        run(first, second, method="mean")
    assert not (tmp_path / "out1").exists()


def test_column_names_with_dots_spaces_and_any_script(run):
    names = ["a.b", " padded ", "收入", "цена", "[bold]", "", "a"]
    columns = {name: [i, None, i] for i, name in enumerate(names[:-1])} | {
        "a": [{"b": 1}, None, {"b": None}]
    }
    ran = run(columns, method="mice")
    assert ran.table.to_pydict() == {name: [i] * 3 for i, name in enumerate(names)} | {
        "a": columns["a"]
    }
    assert imp.verify(ran.output).problems == []


def test_a_giant_file_is_shared_among_tasks_and_comes_out_whole(tmp_path, tiny_splits):
    table = tables.mixed_table(1000)
    (source := tmp_path / "in").mkdir()
    with pq.ParquetWriter(source / "giant.parquet", table.schema) as writer:
        for start, end in ((0, 50), (50, 60), (60, 700), (700, 750), (750, 1000)):
            writer.write_table(table[start:end])
    assert imp.run(source, tmp_path / "out", method="locf", dry_run=True).splits > 2
    result = imp.run(source, tmp_path / "out", method="locf")
    assert pq.read_metadata(f"{result.data}/giant.parquet").num_row_groups == 5
    assert (
        tables.read(result.data)["x"].to_pylist()[5:] == table["x"].to_pandas().ffill().tolist()[5:]
    )
    tables.assert_audit_is_the_difference(source, result.output)


def test_many_tiny_files_and_many_columns(run, tmp_path, monkeypatch):
    monkeypatch.setattr("impute_dask.engine.local._MANY_FILES", 400)
    for i in range(450):
        write(tmp_path / f"many/part-{i}.parquet", {"x": [i + 0.25, None]})
    assert run(tmp_path / "many", method="median")["x"] == [
        v for i in range(450) for v in (i + 0.25, 224.75)
    ]
    (tmp_path / "many/part-300.parquet").write_bytes(b"PAR1 and no more")
    with pytest.raises(imp.InputError, match=r"part-300\.parquet is truncated"):
        run(tmp_path / "many", method="median")
    wide = run({f"c{j}": [j, None, j + 2] for j in range(2000)}, method="mean")
    assert np.array_equal([column[1].as_py() for column in wide.table.columns], np.arange(2000) + 1)


class PlainKeys(encryption.KmsClient):
    def wrap_key(self, key, name):
        return key.hex()


@pytest.mark.parametrize("plain_footer", [False, True])
def test_an_encrypted_file_is_refused_by_name(tmp_path, plain_footer):
    settings = encryption.EncryptionConfiguration(
        "k", column_keys={"k": ["x"]}, plaintext_footer=plain_footer, double_wrapping=False
    )
    properties = encryption.CryptoFactory(lambda _: PlainKeys()).file_encryption_properties(
        encryption.KmsConnectionConfig(), settings
    )
    write(tmp_path / "in/secret.parquet", {"x": [1, None]}, encryption_properties=properties)
    with pytest.raises(imp.InputError, match=r"secret\.parquet is encrypted"):
        imp.run(tmp_path / "in", tmp_path / "out")


def test_corruption_in_a_column_that_no_step_needs_is_found_too(tmp_path):
    notes = [f"note number {i}" for i in range(5000)]
    for name in ("a", "b"):
        path = write(
            tmp_path / f"in/{name}.parquet",
            {"note": [[n] for n in notes], "x": [None, *range(4999)]},
            compression="zstd",
        )
    content = bytearray(path.read_bytes())
    content[100:400] = bytes(300)
    path.write_bytes(content)
    with pytest.raises(imp.InputError, match=r"b\.parquet is corrupt"):
        imp.run(tmp_path / "in", tmp_path / "out", method="mean")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("marker", "inside", "kind"),
    [
        ("metadata/v1.metadata.json", "", "Iceberg"),
        ("metadata/v1.metadata.json", "data", "Iceberg"),
        (".hoodie/hoodie.properties", "", "Hudi"),
    ],
)
def test_other_table_formats_are_refused_by_name(tmp_path, marker, inside, kind):
    write(tmp_path / "t/data/a.parquet", {"x": [1, None]})
    (tmp_path / "t" / marker).parent.mkdir()
    (tmp_path / "t" / marker).write_text("{}")
    with pytest.raises(imp.InputError, match=kind):
        imp.run(tmp_path / "t" / inside, tmp_path / "out")


def test_a_string_column_that_is_not_utf8_is_refused_by_name(run):
    latin = pa.array(["Köln".encode("latin-1"), None]).view(pa.string())
    with pytest.raises(imp.InputError, match=r"part-0\.parquet, column 'town', is corrupt.*UTF8"):
        run({"town": latin}, method="mode")

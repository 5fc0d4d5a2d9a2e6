import datetime
import io
import uuid
from decimal import Decimal

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import impute_dask as imp
from impute_dask.io import rewriter
from impute_dask.parquet.footer import Footer
from impute_dask.parquet.format import OffsetIndex, PageHeader
from impute_dask.testing import tables
from tests.io.readers import READERS
from tests.support import write

DAY, NOON = datetime.date(2026, 1, 1), datetime.datetime(2026, 1, 1, 12)


# Each type, with a function that gives ascending values for 0 to 100.
TYPES = [
    *((t, lambda i: i - 50) for t in (pa.int8(), pa.int16(), pa.int32(), pa.int64())),
    *((t, lambda i: 2 * i) for t in (pa.uint8(), pa.uint16())),
    (pa.uint32(), lambda i: 2**31 - 50 + i),
    (pa.uint64(), lambda i: 2**63 + (i - 50) * 2**40),
    *((t, lambda i: (i - 50) / 4) for t in (pa.float16(), pa.float32(), pa.float64())),
    *(
        (t, lambda i: Decimal(i - 50) / 100)
        for t in (pa.decimal32(4, 2), pa.decimal64(12, 2), pa.decimal128(9, 2))
    ),
    (pa.decimal128(38, 10), lambda i: Decimal((i - 50) * 10**25)),
    (pa.decimal256(60, 2), lambda i: Decimal((i - 50) * 10**50)),
    (pa.bool_(), lambda i: i > 30),
    *((t, lambda i: f"é{i:03}") for t in (pa.string(), pa.large_string(), pa.string_view())),
    (pa.dictionary(pa.int8(), pa.string()), lambda i: f"level {i:03}"),
    *((t, lambda i: bytes([i + 100, 0])) for t in (pa.binary(), pa.binary(2))),
    (pa.uuid(), lambda i: uuid.UUID(int=i << 121).bytes),
    (pa.json_(), lambda i: f'{{"n": {100 + i}}}'),
    *((t, lambda i: DAY + datetime.timedelta(i)) for t in (pa.date32(), pa.date64())),
    *(
        (t, lambda i: datetime.time(1, i // 60, i % 60))
        for t in (pa.time32("s"), pa.time32("ms"), pa.time64("us"), pa.time64("ns"))
    ),
    *(
        (pa.timestamp(unit, zone), lambda i: NOON + datetime.timedelta(seconds=i))
        for unit, zone in (("s", None), ("ms", "UTC"), ("us", "Europe/Paris"), ("ns", None))
    ),
    (pa.duration("ms"), lambda i: datetime.timedelta(seconds=i)),
]


def array_of(type_, values):
    if isinstance(type_, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(type_, pa.array(values, type_.storage_type))
    return pa.array(values, type_)


def chunks(path, column):
    """Each row group's metadata and compressed bytes for one leaf."""
    content, metadata = path.read_bytes(), pq.read_metadata(path)
    for g in range(metadata.num_row_groups):
        chunk = metadata.row_group(g).column(column)
        start = chunk.dictionary_page_offset or chunk.data_page_offset
        yield chunk, content[start : start + chunk.total_compressed_size]


@pytest.mark.parametrize("method", ["mode", "median", "knn", "mice"])
def test_every_flat_type_can_be_filled_when_named(run, method, tmp_path):
    steps = [10, 30, 30, None, 30, 50, 30]
    columns = {str(t): array_of(t, [s and make(s) for s in steps]) for t, make in TYPES}
    ran = run(
        columns | {"x": [1.0, 3, 3, 3, 3, 5, 3]},
        method=method,
        columns=list(columns),
        **({"k": 3} if method == "knn" else {}),
    )
    before = tables.read(ran.source)
    assert ran.table.schema.equals(before.schema, check_metadata=True)
    for name in columns:
        values = before[name].to_pylist()
        assert ran[name][:3] + ran[name][4:] == values[:3] + values[4:], name
        is_estimate = method in ("knn", "mice") and values[0] < ran[name][3] < values[5]
        assert ran[name][3] == values[2] or is_estimate, name
    assert imp.verify(ran.output).problems == []
    imp.restore(ran.output, tmp_path / "back")
    assert tables.read(tmp_path / "back").equals(before)


@settings(max_examples=80)
@given(
    kind=st.sampled_from(TYPES),
    seed=st.integers(0, 1000),
    options=st.fixed_dictionaries(
        {
            "compression": st.sampled_from(["none", "snappy", "gzip", "zstd", "lz4", "brotli"]),
            "row_group_size": st.sampled_from([40, 150, 2000]),
            "data_page_version": st.sampled_from(["1.0", "2.0"]),
            "use_dictionary": st.booleans(),
            "write_page_index": st.booleans(),
            "write_page_checksum": st.booleans(),
            "store_decimal_as_integer": st.booleans(),
            "write_time_adjusted_to_utc": st.booleans(),
            "store_schema": st.booleans(),
        }
    ),
    drops=st.booleans(),
    room=st.sampled_from([0, 5000, 10**6]),
)
def test_types_encodings_and_layouts(
    tmp_path_factory, tiny_splits, monkeypatch, kind, seed, options, drops, room
):
    monkeypatch.setattr(rewriter, "BUFFER_BYTES", room)
    (type_, make), rng, folder = kind, np.random.default_rng(seed), tmp_path_factory.mktemp("w")
    steps = np.where(rng.random(1000) < 0.2, 70, rng.integers(0, 101, 1000)).tolist()
    gaps = (rng.random(1000) < 0.1) & (np.arange(1000) >= rng.integers(0, 600))
    columns = {
        "v": array_of(
            type_, [None if gap else make(s) for s, gap in zip(steps, gaps, strict=True)]
        ),
        "other": pa.array(rng.normal(size=1000), mask=rng.random(1000) < 0.02),
        "nested": [None if i % 7 == 0 else [{"a": i}] * (i % 3) for i in range(1000)],
    }
    source = write(folder / "a.parquet", columns, max_rows_per_page=64, **options)
    recipe = [{"method": "mode", "columns": "v"}, {"method": "drop_rows", "columns": "other"}][
        : 1 + drops
    ]
    imp.run(source, folder / "out", recipe={"steps": recipe})
    written = folder / "out/data/a.parquet"

    before, after = pq.read_table(source), pq.read_table(written, page_checksum_verification=True)
    mode = before["v"][int(np.flatnonzero((np.array(steps) == 70) & ~gaps)[0])].as_py()
    rows = [r | {"v": mode if r["v"] is None else r["v"]} for r in before.to_pylist()]
    assert after.to_pylist() == [row for row in rows if not (drops and row["other"] is None)]
    assert after.schema.equals(before.schema, check_metadata=True)
    assert pq.read_metadata(written).schema.equals(pq.read_metadata(source).schema)

    # A changed chunk has the codec and the statistics that pyarrow gives the same values.
    file, codec = pq.ParquetFile(written), next(chunks(source, 0))[0].compression
    for g, (chunk, _) in enumerate(chunks(written, 0)):
        pq.write_table(file.read_row_group(g, ["v"]), again := io.BytesIO(), **options)
        wanted, actual = pq.read_metadata(again).row_group(0).column(0).statistics, chunk.statistics
        assert (actual.min_raw, actual.max_raw, actual.null_count) == (
            wanted.min_raw,
            wanted.max_raw,
            0,
        )
        assert chunk.compression == codec
    for _, content in chunks(written, 0):
        assert (PageHeader.decode(content).checksum is not None) == options["write_page_checksum"]
    for leaf in () if drops else (1, 2):
        assert [c for _, c in chunks(written, leaf)] == [c for _, c in chunks(source, leaf)]
    assert imp.verify(folder / "out").problems == []


def test_indexes_and_filters_move_with_their_chunks_and_stale_sorting_goes(tmp_path):
    n = np.arange(5000)
    columns = {"a": n // 100, "b": pa.array(n, mask=n == 3), "c": [f"v{i}" for i in n]}
    source = write(
        tmp_path / "a.parquet",
        columns,
        row_group_size=2500,
        max_rows_per_page=500,
        write_page_index=True,
        bloom_filter_options={"b": {"ndv": 2500}, "c": {"ndv": 2500}},
        sorting_columns=[pq.SortingColumn(leaf) for leaf in range(3)],
    )
    imp.run(source, tmp_path / "out", method="constant", columns="b", value=-1)
    written = tmp_path / "out/data/a.parquet"
    metadata = pq.read_metadata(written)
    assert [len(metadata.row_group(g).sorting_columns) for g in (0, 1)] == [1, 3]

    def excluded(column, value):
        probe = f"parquet_bloom_probe('{written}', '{column}', {value})"
        return [
            row[0] for row in duckdb.sql(f"SELECT bloom_filter_excludes FROM {probe}").fetchall()
        ]

    assert (excluded("b", -1), excluded("c", "'v4000'")) == ([False, True], [True, False])
    with pa.OSFile(str(written)) as file:
        for chunk in (c for group in Footer.read(file).meta.row_groups for c in group.columns):
            pages = OffsetIndex.decode(
                file.read_at(chunk.offset_index_length, chunk.offset_index_offset)
            ).pages
            headers = [PageHeader.decode(file.read_at(200, page.offset)) for page in pages]
            assert pages[0].offset == chunk.meta.data_page_offset
            assert {header.type for header in headers} <= {0, 3}
            assert chunk.column_index_length


def test_a_bloom_filter_of_booleans_is_left_out_of_a_filled_chunk(tmp_path):
    # pyarrow cannot write one, so the booleans are given that of the numbers.
    columns = {"b": [True, None, True], "n": [1, 2, 3]}
    source = write(tmp_path / "a.parquet", columns, bloom_filter_options={"n": {"ndv": 3}})
    content = source.read_bytes()
    footer = Footer.read(pa.BufferReader(content))
    pages, (flags, counts) = content[: -len(footer.tail())], footer.meta.row_groups[0].columns
    flags.meta.bloom_filter_offset = counts.meta.bloom_filter_offset
    source.write_bytes(pages + footer.tail())
    imp.run(source, tmp_path / "out", method="mode")
    assert pq.read_table(tmp_path / "out/data/a.parquet")["b"].to_pylist() == [True] * 3


@pytest.mark.parametrize("dictionary", [False, True])
def test_long_chunks_have_the_statistics_and_the_bits_that_pyarrow_writes(tmp_path, dictionary):
    steps = [None, *(i % 101 for i in range(5000))]
    columns = {
        str(t): array_of(t, [s if s is None else make(s) for s in steps]) for t, make in TYPES
    }
    odd = {"low": [0.0, 1.0], "high": [-0.0, -np.inf], "zeros": [0.0, -0.0]}
    columns |= {name: [None, *pair * 2500] for name, pair in odd.items()}
    source = write(tmp_path / "a.parquet", columns, use_dictionary=dictionary)
    imp.run(source, tmp_path / "out", method="nocb", columns=list(columns))
    written = tmp_path / "out/data/a.parquet"
    again = write(tmp_path / "again.parquet", pq.read_table(written), use_dictionary=dictionary)

    def statistics(path):
        (group,) = Footer.read(pa.BufferReader(path.read_bytes())).meta.row_groups
        actual = (column.meta.statistics for column in group.columns)
        return [(s.min, s.max, s.old_min, s.old_max, s.null_count) for s in actual]

    assert statistics(written) == statistics(again)
    assert pq.read_table(written)[1:].equals(pq.read_table(source)[1:])
    zeros = duckdb.sql(f"SELECT zeros FROM '{written}'").fetchnumpy()["zeros"]
    assert np.signbit(zeros[1:]).tolist() == [False, True] * 2500


def test_a_bound_of_zero_is_not_called_exact(run):
    written = run({"x": [0.0, None, 2.0]}, method="mean").output / "data/part-0.parquet"
    asked = f"SELECT min_is_exact, max_is_exact FROM parquet_metadata('{written}')"
    assert duckdb.sql(asked).fetchall() == [(False, True)]


@pytest.mark.parametrize("digits", [1, 3, 6, 16])
@pytest.mark.parametrize("dictionary", [False, True])
def test_fast_compression_costs_little_size(tmp_path, digits, dictionary):
    rng, options = np.random.default_rng(0), {"compression": "zstd", "use_dictionary": dictionary}
    x = pa.array(rng.normal(size=60_000).round(digits), mask=rng.random(60_000) < 0.1)
    imp.run(write(tmp_path / "a.parquet", {"x": x}, **options), tmp_path / "out", method="mean")
    written = tmp_path / "out/data/a.parquet"
    usual = write(tmp_path / "usual.parquet", pq.read_table(written), **options)
    assert written.stat().st_size <= 1.07 * usual.stat().st_size
    assert pl.read_parquet(written).equals(pl.read_parquet(usual))
    assert duckdb.sql(f"FROM '{written}' EXCEPT ALL FROM '{usual}'").fetchall() == []


def test_int96_keeps_far_years_and_nanoseconds(run, tmp_path):
    far = pa.array([datetime.datetime(9999, 12, 31), None, datetime.datetime(9999, 12, 31)])
    fine = pa.array([1_000_000_001, None, 1_000_000_001], pa.timestamp("ns"))
    source = write(
        tmp_path / "a.parquet", {"far": far, "fine": fine}, use_deprecated_int96_timestamps=True
    )
    written = run(source, method="mode", columns=["far", "fine"]).output / "data/a.parquet"
    assert pq.read_metadata(written).schema.column(0).physical_type == "INT96"
    assert (
        pq.read_table(written, coerce_int96_timestamp_unit="us")["far"].to_pylist()
        == [far[0].as_py()] * 3
    )
    assert pq.read_table(written)["fine"].cast(pa.int64()).to_pylist() == [
        1_000_000_001,
        10**9,
        1_000_000_001,
    ]


def test_a_giant_row_group_keeps_the_order_of_a_categorical(run, tiny_splits):
    levels = pa.array(["low", "unused", "high"])
    indices = pa.array(np.tile([2, 2, 0], 2000), pa.int8(), mask=np.arange(6000) == 5000)
    ran = run({"c": pa.DictionaryArray.from_arrays(indices, levels, ordered=True)}, method="mode")
    assert pq.read_metadata(ran.output / "data/part-0.parquet").num_row_groups == 1
    assert (ran.table["c"].chunk(0).dictionary, ran["c"][5000]) == (levels, "high")


@pytest.mark.parametrize("room", [0, 30_000, 10**6])
def test_a_giant_row_group_keeps_dictionaries_and_indexes_while_there_is_room(
    run, tmp_path, tiny_splits, monkeypatch, room
):
    monkeypatch.setattr(rewriter, "BUFFER_BYTES", room)
    n, gaps = np.arange(6000) % 7, np.arange(6000) % 1000 == 999
    columns = {"n": pa.array(n, mask=gaps), "s": pa.array(n.astype(str), mask=gaps)}
    ran = run(write(tmp_path / "a.parquet", columns, write_page_index=True), method="locf")
    assert ran["n"] == list(map(int, ran["s"])) == np.where(gaps, (n - 1) % 7, n).tolist()
    actual = [next(chunks(ran.output / "data/a.parquet", leaf))[0] for leaf in (0, 1)]
    kept = [room > 50_000, room > 0]
    assert [c.has_dictionary_page for c in actual] == [c.has_offset_index for c in actual] == kept


def test_small_row_groups_do_not_repeat_each_others_strings(run, tmp_path):
    words = pa.array([f"word {i // 3}" for i in range(20_000)], mask=np.arange(20_000) % 50 == 1)
    source = write(tmp_path / "a.parquet", {"s": words}, row_group_size=200)
    written = run(source, method="locf", columns="s").output / "data/a.parquet"
    assert written.stat().st_size < 1.1 * source.stat().st_size


@pytest.mark.parametrize("method", ["interpolate", "smote"])
def test_a_long_audit_reads_alike_everywhere(run, method):
    rng = np.random.default_rng(0)
    x = pa.array(rng.normal(size=30_000).round(1), mask=rng.random(30_000) < 0.3)
    table = pa.table({"x": x, "label": rng.random(30_000) < 0.1})
    ran = run(table[:20_000], table[20_000:], method=method, target="label")
    path = max((ran.output / "audit").iterdir(), key=lambda path: path.stat().st_size)
    first, *others = (read(path).to_pylist() for read in READERS.values())
    assert len(first) > 5000
    assert others == [first, first]


def test_a_file_without_gaps_is_copied_whole(run):
    ran = run({"x": [1, 2]}, {"x": [None, 2]}, method="mean")
    assert (ran.output / "data/part-0.parquet").read_bytes() == (
        ran.source / "part-0.parquet"
    ).read_bytes()


def test_an_audit_file_names_only_the_files_of_its_own_donors(tmp_path):
    for day in range(40):
        write(tmp_path / f"in/day={day}/a.parquet", {"v": [None, np.sin(day), None]})
    result = imp.run(tmp_path / "in", tmp_path / "out", method="locf")
    donors = imp.audit(result.output, file="day=39/a.parquet")["donors"].to_pylist()
    assert donors == [[{"file": f"day={day}/a.parquet", "row": 1}] for day in (38, 39)]
    stored = (path.read_bytes() for path in (tmp_path / "out/audit").iterdir())
    assert sum(b"day=20/a.parquet" in content for content in stored) == 2

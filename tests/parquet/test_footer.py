import io

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from thrift.protocol.TCompactProtocol import TCompactProtocol
from thrift.Thrift import TType
from thrift.transport.TTransport import TMemoryBuffer

import impute_dask as imp
from impute_dask.parquet.thrift import I32, Struct, field
from tests.support import snapshot

SCALARS = {
    TType.BOOL: ("Bool", st.booleans()),
    TType.BYTE: ("Byte", st.integers(-128, 127)),
    TType.I16: ("I16", st.integers(-(2**15), 2**15 - 1)),
    TType.I64: ("I64", st.integers(-(2**63), 2**63 - 1)),
    TType.DOUBLE: ("Double", st.floats(allow_nan=False)),
    TType.STRING: ("Binary", st.binary(max_size=20)),
}
scalars = st.one_of(st.tuples(st.just(kind), values) for kind, (_, values) in SCALARS.items())
values = st.recursive(
    scalars,
    lambda inner: (
        st.tuples(st.just(TType.STRUCT), st.dictionaries(st.integers(1, 300), inner, max_size=4))
        | st.tuples(st.just(TType.LIST), st.tuples(inner, st.integers(0, 20)))
    ),
    max_leaves=8,
)


def encode(value):
    """With Thrift's pure-Python protocol. A list is one element and how often it repeats."""
    protocol = TCompactProtocol(buffer := TMemoryBuffer())

    def put(kind, content):
        if kind == TType.STRUCT:
            protocol.writeStructBegin("")
            for id_, (inner, item) in sorted(content.items()):
                protocol.writeFieldBegin("", inner, id_)
                put(inner, item)
                protocol.writeFieldEnd()
            protocol.writeFieldStop()
            protocol.writeStructEnd()
        elif kind == TType.LIST:
            protocol.writeListBegin(content[0][0], content[1])
            for _ in range(content[1]):
                put(*content[0])
            protocol.writeListEnd()
        else:
            getattr(protocol, "write" + (SCALARS[kind][0] if kind in SCALARS else "I32"))(content)

    put(TType.STRUCT, value)
    return buffer.getvalue()


@settings(max_examples=150)
@given(unknown=st.dictionaries(st.integers(2, 300), values, max_size=5))
def test_fields_that_we_do_not_know_survive_an_edit(unknown):
    class Known(Struct):
        count = field(1, I32)

    decoded = Known.decode(encode({1: (TType.I32, 5)} | unknown))
    assert decoded.replace(count=decoded.count + 1).encode() == encode(
        {1: (TType.I32, 6)} | unknown
    )


def small_file():
    columns = {"x": [1.5, None, 3.5, 1.5], "s": ["a", "a", None, "b"], "l": [[1], [], None, [2, 3]]}
    pq.write_table(
        pa.table(columns),
        sink := io.BytesIO(),
        row_group_size=2,
        write_page_index=True,
        store_schema=False,
    )
    content = sink.getvalue()
    length = int.from_bytes(content[-8:-4], "little")
    return content[: -8 - length], content[-8 - length : -8]


def with_footer(pages, footer):
    return pages + footer + len(footer).to_bytes(4, "little") + b"PAR1"


def test_a_future_field_of_the_footer_is_in_the_output(tmp_path):
    pages, footer = small_file()
    # The long form of a field header (a binary, id 77 as a zigzag varint) takes the stop's place.
    future = b"\x08\x9a\x01\x06future"
    (tmp_path / "a.parquet").write_bytes(with_footer(pages, footer[:-1] + future + b"\0"))
    imp.run(tmp_path / "a.parquet", tmp_path / "out", method="mode")
    written = tmp_path / "out/data/a.parquet"
    assert written.read_bytes()[:-9].endswith(future)
    assert duckdb.sql(f"SELECT x FROM '{written}'").fetchall() == [(1.5,), (1.5,), (3.5,), (1.5,)]


def test_a_nested_name_that_is_no_text_is_refused(tmp_path):
    pages, footer = small_file()
    (tmp_path / "a.parquet").write_bytes(with_footer(pages, footer.replace(b"list", b"lis\x80")))
    with pytest.raises(imp.InputError, match=r"a\.parquet is corrupt"):
        imp.run(tmp_path / "a.parquet", tmp_path / "out", method="mode")


@settings(max_examples=400)
@example(where=0.173828125, byte=1, in_footer=False)  # an index beyond its dictionary
@given(where=st.floats(0, 1, exclude_max=True), byte=st.integers(0, 255), in_footer=st.booleans())
def test_a_damaged_file_is_refused_by_name_or_filled_as_it_reads(
    tmp_path_factory, where, byte, in_footer
):
    folder, parts = tmp_path_factory.mktemp("fuzz"), list(map(bytearray, small_file()))
    parts[in_footer][int(where * len(parts[in_footer]))] = byte
    (source := folder / "damaged.parquet").write_bytes(with_footer(*parts))
    try:
        imp.run(source, folder / "out", method="mode")
    except imp.InputError as error:
        refusal = str(error)
    else:
        before, after = (
            pq.ParquetFile(p).read() for p in (source, folder / "out/data" / source.name)
        )
        for old, new in zip(before.columns, after.columns, strict=True):
            kept = (
                old.is_valid()
                if old.type != pa.float64()
                else old.is_nan().cast(pa.int8()).fill_null(1).to_numpy() == 0
            )
            assert new.filter(kept).equals(old.filter(kept))
        return
    assert "damaged.parquet" in refusal
    assert snapshot(folder / "out") == {}

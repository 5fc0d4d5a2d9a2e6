"""The parts of parquet.thrift that we read or change, and those that most files have.

Undeclared fields are preserved too, but each process must first discover them, which is slow.
"""

from enum import IntEnum

from impute_dask.parquet.thrift import BOOL, BYTES, I8, I16, I32, I64, TEXT, Struct, field

MAGIC = b"PAR1"
ENCRYPTED_MAGIC = b"PARE"


class Type(IntEnum):
    BOOLEAN, INT32, INT64, INT96, FLOAT, DOUBLE, BYTE_ARRAY, FIXED = range(8)


class Repetition(IntEnum):
    REQUIRED, OPTIONAL, REPEATED = range(3)


class Converted(IntEnum):
    DECIMAL, UINT_32, UINT_64, INTERVAL = 5, 13, 14, 21


class Encoding(IntEnum):
    PLAIN, PLAIN_DICTIONARY, RLE = 0, 2, 3
    DELTA_BINARY_PACKED, DELTA_LENGTH_BYTE_ARRAY, DELTA_BYTE_ARRAY = 5, 6, 7
    RLE_DICTIONARY, BYTE_STREAM_SPLIT = 8, 9


DICTIONARY = (Encoding.PLAIN_DICTIONARY, Encoding.RLE_DICTIONARY)


class Page(IntEnum):
    DATA, DICTIONARY = 0, 2


class Marker(Struct):
    """A struct of which only the presence matters to us."""


class IntType(Struct):
    bit_width: int = field(1, I8)
    is_signed: bool = field(2, BOOL)


class DecimalType(Struct):
    scale: int = field(1, I32)
    precision: int = field(2, I32)


class TimeUnit(Struct):
    millis: Marker | None = field(1, Marker)
    micros: Marker | None = field(2, Marker)
    nanos: Marker | None = field(3, Marker)


class TimeType(Struct):
    is_utc: bool = field(1, BOOL)
    unit: TimeUnit = field(2, TimeUnit)


class VariantType(Struct):
    """Not a `Marker`, which would be given the fields that are discovered here."""


class LogicalType(Struct):
    string: Marker | None = field(1, Marker)
    map: Marker | None = field(2, Marker)
    list: Marker | None = field(3, Marker)
    enum: Marker | None = field(4, Marker)
    decimal: DecimalType | None = field(5, DecimalType)
    date: Marker | None = field(6, Marker)
    time: TimeType | None = field(7, TimeType)
    timestamp: TimeType | None = field(8, TimeType)
    integer: IntType | None = field(10, IntType)
    always_null: Marker | None = field(11, Marker)
    json: Marker | None = field(12, Marker)
    bson: Marker | None = field(13, Marker)
    uuid: Marker | None = field(14, Marker)
    float16: Marker | None = field(15, Marker)
    variant: VariantType | None = field(16, VariantType)


class SchemaElement(Struct):
    type: int | None = field(1, I32)
    type_length: int = field(2, I32)
    repetition: int = field(3, I32)
    name: str = field(4, TEXT)
    num_children: int | None = field(5, I32)
    converted_type: int | None = field(6, I32)
    scale: int | None = field(7, I32)
    precision: int | None = field(8, I32)
    field_id: int | None = field(9, I32)
    logical_type: LogicalType | None = field(10, LogicalType)


class KeyValue(Struct):
    key: bytes = field(1, BYTES)
    value: bytes | None = field(2, BYTES)


class Statistics(Struct):
    old_max: bytes | None = field(1, BYTES)
    old_min: bytes | None = field(2, BYTES)
    null_count: int | None = field(3, I64)
    distinct_count: int | None = field(4, I64)
    max: bytes | None = field(5, BYTES)
    min: bytes | None = field(6, BYTES)
    is_max_exact: bool | None = field(7, BOOL)
    is_min_exact: bool | None = field(8, BOOL)
    nan_count: int | None = field(9, I64)


class PageEncodings(Struct):
    page_type: int = field(1, I32)
    encoding: int = field(2, I32)
    count: int = field(3, I32)


class SizeStatistics(Struct):
    string_bytes: int | None = field(1, I64)
    repetition_levels: list[int] | None = field(2, [I64])
    definition_levels: list[int] | None = field(3, [I64])


class ColumnMetaData(Struct):
    type: int | None = field(1, I32)
    encodings: list[int] = field(2, [I32])
    path: list[str] = field(3, [TEXT])
    codec: int = field(4, I32)
    num_values: int = field(5, I64)
    uncompressed_size: int = field(6, I64)
    compressed_size: int = field(7, I64)
    key_value_metadata: list[KeyValue] | None = field(8, [KeyValue])
    data_page_offset: int = field(9, I64)
    index_page_offset: int | None = field(10, I64)
    dictionary_page_offset: int | None = field(11, I64)
    statistics: Statistics | None = field(12, Statistics)
    encoding_stats: list[PageEncodings] | None = field(13, [PageEncodings])
    bloom_filter_offset: int | None = field(14, I64)
    bloom_filter_length: int | None = field(15, I32)
    size_statistics: SizeStatistics | None = field(16, SizeStatistics)


class ColumnChunk(Struct):
    file_path: bytes | None = field(1, BYTES)
    file_offset: int = field(2, I64)
    meta: ColumnMetaData = field(3, ColumnMetaData)
    offset_index_offset: int | None = field(4, I64)
    offset_index_length: int | None = field(5, I32)
    column_index_offset: int | None = field(6, I64)
    column_index_length: int | None = field(7, I32)


class SortingColumn(Struct):
    leaf: int = field(1, I32)
    is_descending: bool = field(2, BOOL)
    has_nulls_first: bool = field(3, BOOL)


class RowGroup(Struct):
    columns: list[ColumnChunk] = field(1, [ColumnChunk])
    uncompressed_size: int = field(2, I64)
    num_rows: int = field(3, I64)
    sorting_columns: list[SortingColumn] | None = field(4, [SortingColumn])
    file_offset: int | None = field(5, I64)
    compressed_size: int | None = field(6, I64)
    ordinal: int | None = field(7, I16)


class ColumnOrder(Struct):
    by_type: Marker | None = field(1, Marker)
    ieee_754_total: Marker | None = field(2, Marker)


class Encryption(Struct):
    pass


class FileMetaData(Struct):
    version: int = field(1, I32)
    schema: list[SchemaElement] = field(2, [SchemaElement])
    num_rows: int = field(3, I64)
    row_groups: list[RowGroup] = field(4, [RowGroup])
    key_value_metadata: list[KeyValue] | None = field(5, [KeyValue])
    created_by: bytes | None = field(6, BYTES)
    column_orders: list[ColumnOrder] | None = field(7, [ColumnOrder])
    encryption: Encryption | None = field(8, Encryption)


class PageLocation(Struct):
    offset: int = field(1, I64)


class OffsetIndex(Struct):
    pages: list[PageLocation] = field(1, [PageLocation])


class BloomFilterHeader(Struct):
    num_bytes: int = field(1, I32)


class DataPageHeader(Struct):
    num_values: int = field(1, I32)
    encoding: int = field(2, I32)
    definition_encoding: int = field(3, I32)
    repetition_encoding: int = field(4, I32)


class DictionaryPageHeader(Struct):
    num_values: int = field(1, I32)
    encoding: int = field(2, I32)


class PageHeader(Struct):
    type: int = field(1, I32)
    uncompressed_size: int = field(2, I32)
    compressed_size: int = field(3, I32)
    checksum: int | None = field(4, I32)
    data: DataPageHeader | None = field(5, DataPageHeader)
    dictionary: DictionaryPageHeader | None = field(7, DictionaryPageHeader)

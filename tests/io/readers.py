"""Independent Parquet readers, each giving an Arrow table."""

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

READERS = {
    "pyarrow": lambda path: pq.ParquetFile(path, coerce_int96_timestamp_unit="us").read(),
    "duckdb": lambda path: pa.table(duckdb.connect().sql(f"FROM '{path}'")),
    "polars": lambda path: pl.read_parquet(path).to_arrow(),
}

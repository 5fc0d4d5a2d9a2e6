"""What a job would cost if it filled nothing."""

from pathlib import Path


def read_and_write(source: Path, target: Path) -> None:
    import pyarrow.parquet as pq

    for i, path in enumerate([source] if source.is_file() else sorted(source.rglob("*.parquet"))):
        pq.write_table(pq.ParquetFile(path).read(), target.with_stem(str(i)), compression="zstd")


def import_pandas_and_pyarrow(source: Path, target: Path) -> None:
    import pandas  # noqa: F401
    import pyarrow.parquet  # noqa: F401

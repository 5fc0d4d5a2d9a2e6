"""Polars' streaming engine. It is told by the footers which columns have nulls."""

from pathlib import Path

import polars as pl


def _fill(statistic: str, source: Path, target: Path) -> None:
    frame = pl.scan_parquet(source, hive_partitioning=False)
    schema, nulls = frame.collect_schema(), frame.null_count().collect(engine="streaming")
    holed = {name: type_ for name, type_ in schema.items() if nulls[name][0]}

    def value(name: str) -> pl.Expr:
        if not holed[name].is_numeric():
            return pl.col(name).drop_nulls().mode().first()
        found = getattr(pl.col(name), statistic)()
        return found.round().cast(holed[name]) if holed[name].is_integer() else found

    values = frame.select(map(value, holed)).collect(engine="streaming").row(0, named=True)
    filled = frame.with_columns(pl.col(name).fill_null(value) for name, value in values.items())
    filled.sink_parquet(target, compression="zstd")


def polars_mean(source: Path, target: Path) -> None:
    _fill("mean", source, target)


def polars_median(source: Path, target: Path) -> None:
    _fill("median", source, target)

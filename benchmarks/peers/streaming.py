"""Polars' streaming engine. It is told by the footers which columns have nulls."""

from functools import partial
from pathlib import Path

import polars as pl


def _fill(statistic: str, source: Path, target: Path) -> None:
    frame = pl.scan_parquet(source, hive_partitioning=False)
    schema, nulls = frame.collect_schema(), frame.null_count().collect(engine="streaming")
    holed = {name: type_ for name, type_ in schema.items() if nulls[name][0]}

    def value(name: str) -> pl.Expr:
        if statistic == "zero":
            return pl.lit(0).cast(holed[name]).alias(name)
        if statistic == "mode" or not holed[name].is_numeric():
            return pl.col(name).drop_nulls().mode().first()
        found = getattr(pl.col(name), statistic)()
        return found.round().cast(holed[name]) if holed[name].is_integer() else found

    values = frame.select(map(value, holed)).collect(engine="streaming").to_dicts()
    fills = [pl.col(name).fill_null(value) for row in values for name, value in row.items()]
    frame.with_columns(fills).sink_parquet(target, compression="zstd")


polars_mean, polars_median, polars_mode, polars_min, polars_zero = (
    partial(_fill, statistic) for statistic in ("mean", "median", "mode", "min", "zero")
)

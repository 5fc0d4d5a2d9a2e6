"""Our own Python interface, to set beside the command line."""

from pathlib import Path

import impute_dask as imp


def python_run(source: Path, target: Path) -> None:
    result = imp.run(source, target.parent / "run", method="mice")
    Path(result.data).rename(target.parent / "data")
    for other in Path(result.output).rglob("*.parquet"):
        other.unlink()


def python_impute(source: Path, target: Path) -> None:
    import pandas as pd

    imp.impute(pd.read_parquet(source), "mice").to_parquet(target, compression="zstd")

"""Hide a fifth of the cells of real tables, and score how well each method fills them.

    python -m benchmarks.accuracy TABLES_FOLDER [--method NAME]... [--table NAME]...

The error is each column's RMSE or share of wrong classes over that of its mean or mode, averaged
over the columns. `reference` is MissForest as published, on scikit-learn's forests.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import impute_dask as imp
from impute_dask.table.numbers import is_number

METHODS = ["auto", "boost", "mice", "em", "knn", "regression", "soft_impute", "iterative_svd"]
METHODS += ["fuzzy_kmeans", "missforest", "neural", "vote"]
_ROWS, _LEVELS, _HIDDEN = 10_000, 50, 0.2


def hide(table: pa.Table, seed: int = 0) -> tuple[pa.Table, pa.Table]:
    """A sample of the columns that any imputer can take, and the same with cells hidden."""
    rng = np.random.default_rng(seed)
    table, truth, holed = table.take(rng.permutation(len(table))[:_ROWS]), {}, {}
    for name, cells in zip(table.column_names, table.columns, strict=True):
        most = len(table) if is_number(cells.type) else _LEVELS
        is_known = cells.null_count <= 0.8 * len(table) and not pa.types.is_temporal(cells.type)
        if is_known and 1 < pc.count_distinct(cells).as_py() <= most:
            truth[name] = cells
            holed[name] = pc.if_else(rng.random(len(table)) < _HIDDEN, None, cells)
    return pa.table(truth), pa.table(holed)


def relative_error(truth: pa.Table, holed: pa.Table, filled: pa.Table) -> float:
    ratios = []
    for name in truth.column_names:
        at = pc.and_(truth[name].is_valid(), holed[name].is_null())
        real, found = (table[name].filter(at).to_numpy() for table in (truth, filled))
        if is_number(truth[name].type):
            guesses = found.astype(float), pc.mean(holed[name]).as_py()
            own, plain = (np.linalg.norm(guess - real) for guess in guesses)
        else:
            tally = pc.value_counts(holed[name].drop_null())
            mode = tally.field("values")[np.argmax(tally.field("counts"))].as_py()
            own, plain = np.sum(found != real), np.sum(real != mode)
        ratios += [own / plain] if plain else []
    return float(np.mean(ratios))


def coverage(truth: pa.Table, filled: pa.Table, audit: pa.Table) -> float:
    """The share of hidden numbers within 1.645 of the audit's standard errors of their fills."""
    inside = []
    for name in (name for name in truth.column_names if is_number(truth[name].type)):
        records = audit.filter(pc.field("column") == name)
        real, found = (table[name].take(records["row"]).to_numpy() for table in (truth, filled))
        misses = np.abs(found - real.astype(float))
        inside.append((misses <= 1.645 * records["uncertainty"].to_numpy() + 1e-9)[misses >= 0])
    return float(np.concatenate(inside).mean())


def reference(holed: pa.Table, trees: int = 100, sweeps: int = 10) -> pa.Table:
    """Algorithm 1 of Stekhoven and Bühlmann (2012), with none of this project's code."""
    from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

    frame = holed.to_pandas()
    levels = {}
    for name in (name for name in frame if not is_number(holed[name].type)):
        codes, levels[name] = frame[name].factorize(sort=True)
        frame[name] = np.where(codes < 0, np.nan, codes)
    is_class, is_gap = frame.columns.isin(levels), frame.isna().to_numpy()
    start = frame.mean().where(~is_class, frame.mode().iloc[0])
    state, last = frame.fillna(start).to_numpy(float), np.full(2, np.inf)
    for sweep in range(sweeps):
        new = state.copy()
        for j in (j for j in np.argsort(is_gap.sum(axis=0)) if is_gap[:, j].any()):
            kind = RandomForestClassifier if is_class[j] else RandomForestRegressor
            others, gap = np.delete(new, j, axis=1), is_gap[:, j]
            forest = kind(trees, max_features="sqrt", random_state=sweep)
            new[gap, j] = forest.fit(others[~gap], new[~gap, j]).predict(others[gap])
        steps = new - state
        change = np.array([np.sum(steps[:, ~is_class] ** 2), np.count_nonzero(steps[:, is_class])])
        if (change >= last).all():
            break
        state, last = new, change
    columns = zip(frame.columns, state.T, strict=True)
    return pa.table({n: levels[n][v.astype(int)] if n in levels else v for n, v in columns})


def measure(
    path: Path, method: str, seed: int = 0, **options: object
) -> tuple[float, float, float]:
    """The relative error, the coverage of the 90% intervals, and the CPU seconds."""
    truth, holed = hide(pq.read_table(path), seed)
    started = time.process_time()
    if method == "reference":
        return relative_error(truth, holed, reference(holed)), np.nan, time.process_time() - started
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(holed, source := Path(folder, "holed.parquet"))
        result = imp.run(
            source, Path(folder, "out"), method=method, columns=holed.column_names, **options
        )
        seconds, filled = time.process_time() - started, pq.read_table(result.data)
        covered = coverage(truth, filled, pq.read_table(result.audit))
    return relative_error(truth, holed, filled), covered, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a folder of Parquet files")
    parser.add_argument("--method", action="append", help=f"default: {', '.join(METHODS)}")
    parser.add_argument("--table", action="append", help="default: all")
    parser.add_argument("--seed", type=int, default=0, help="decides which cells are hidden")
    arguments = parser.parse_args()
    names = arguments.table or sorted(path.stem for path in arguments.folder.glob("*.parquet"))
    print("| method |", " | ".join([*names, "mean", "in the 90% interval", "CPU seconds"]), "|")
    for method in arguments.method or METHODS:
        paths = [arguments.folder / f"{name}.parquet" for name in names]
        errors, covered, seconds = np.transpose([measure(p, method, arguments.seed) for p in paths])
        cells = [f"{error:.3f}" for error in (*errors, errors.mean())]
        cells += [f"{covered.mean():.1%}", f"{seconds.sum():.0f}"]
        print(f"| {method} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()

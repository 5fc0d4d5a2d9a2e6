"""How far the fills of a synthetic dataset are from its truth."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.workloads import SCORED_ROWS


def relative_error(data: Path, filled: Path) -> float:
    """Each column's error over that of its mean or mode, averaged. A gap left counts as those."""

    def head(folder: Path, columns: list[str] | None = None) -> pa.Table:
        parts: list[pa.Table] = []
        for path in sorted(folder.rglob("*.parquet")):
            if sum(map(len, parts)) < SCORED_ROWS:
                file = pq.ParquetFile(path)
                parts.append(pa.table(next(file.iter_batches(SCORED_ROWS, columns=columns))))
        return pa.concat_tables(parts)[:SCORED_ROWS]

    truth = head(data / "truth")
    holed, result = (head(folder, truth.column_names) for folder in (data / "input", filled))
    ratios = []
    for name in truth.column_names:
        gaps = holed[name].is_null()
        wanted, found = (t[name].filter(gaps).to_numpy() for t in (truth, result))
        if wanted.dtype == object:
            levels, counts = np.unique(wanted, return_counts=True)
            ratios.append(np.mean(found != wanted) / np.mean(wanted != levels[counts.argmax()]))
        else:
            mean = pc.mean(holed[name]).as_py()
            errors = np.where(np.isnan(found), mean, found) - wanted
            ratios.append(np.sqrt(np.mean(errors**2) / np.mean((mean - wanted) ** 2)))
    return float(np.mean(ratios))

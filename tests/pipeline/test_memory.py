import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

import impute_dask as imp
from tests.support import COMMAND, ROOT, write


@pytest.mark.parametrize("group_rows", [500_000, 6_000_000])
def test_a_run_stays_within_its_estimate_which_does_not_follow_the_file(tmp_path, group_rows):
    rng = np.random.default_rng(0)
    column = pa.array(rng.normal(size=6_000_000), mask=rng.random(6_000_000) < 0.1)
    # The first three are equal, so that fills must keep equations.
    shifts = [0, 0, *range(6)]
    columns = {f"x{j}": pa.concat_arrays([column[k:], column[:k]]) for j, k in enumerate(shifts)}
    source = write(tmp_path / "a.parquet", columns, row_group_size=group_rows, compression="none")
    need = imp.run(source, tmp_path / "out", method="median", workers=1, dry_run=True).memory_needed

    arguments = "run", source, tmp_path / "out", "--method", "median", "--workers", "1"
    line = [sys.executable, "-m", "benchmarks.stopwatch", *COMMAND, *arguments]
    peak = float(subprocess.check_output(line, cwd=ROOT).split()[1]) * 1e6
    assert peak < need < 3 * peak

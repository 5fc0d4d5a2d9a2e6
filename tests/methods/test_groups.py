"""A model for each group of `by`."""

import numpy as np
import pyarrow as pa
import pytest

import impute_dask as imp
from impute_dask.io.splits import DatasetLayout
from impute_dask.pipeline.fit import shuffle, view
from impute_dask.testing import tables


@pytest.mark.parametrize("share_bytes", [2**26, 2**12], ids=["one shard each", "spilled shards"])
def test_groups_are_fitted_from_one_shuffle(tmp_path, monkeypatch, share_bytes):
    rng = np.random.default_rng(0)
    group, x = np.arange(4000) % 20, rng.normal(size=4000)
    y = pa.array(group * x + rng.normal(size=4000), mask=rng.random(4000) < 0.2)
    table = pa.table({"group": group, "x": x, "y": y})
    source, reads, batches = tables.write(table, tmp_path / "in"), [], DatasetLayout.batches
    monkeypatch.setattr(DatasetLayout, "batches", lambda *task: reads.append(1) or batches(*task))
    monkeypatch.setattr(shuffle, "SHARE_BYTES", share_bytes)
    monkeypatch.setattr(view, "SHARE_BYTES", share_bytes)
    result = imp.run(source, tmp_path / "out", method="knn", by="group")

    assert len(reads) == 3  # the survey, the count of groups and the shuffle
    tables.assert_close(tables.read(result.data), imp.impute(table, method="knn", by="group"))
    for record in imp.audit(result.output).to_pylist():
        assert {group[donor["row"]] for donor in record["donors"]} == {group[record["row"]]}

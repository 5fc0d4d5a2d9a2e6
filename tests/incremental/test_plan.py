from copy import deepcopy
from dataclasses import replace

import pytest

import impute_dask as imp
from impute_dask.incremental.plan import plan
from impute_dask.incremental.request import Fault, Request, ScanResults, make_finding
from impute_dask.io.listing import list_input
from impute_dask.io.location import Stamp, locate
from impute_dask.pipeline import publish
from impute_dask.recipe import Recipe
from tests.support import snapshot


def test_a_plan_reads_no_file_and_changes_no_argument(house):
    manifest = house.first_night(replaced="drop", deleted="drop").manifest
    listing = list_input(locate(house.source))
    house.remove(1, 2, 4)
    files = {"day=1/part.parquet": listing.files["day=1/part.parquet"]}
    listing = replace(
        listing, files=files | {"day=2/b.parquet": Stamp(1, "v"), "day=5/c.parquet": Stamp(1, "v")}
    )
    request, before = (
        Request("incremental", Recipe.model_validate(manifest["recipe"])),
        deepcopy(manifest),
    )

    planned = plan(request, listing, manifest)
    assert planned == plan(request, listing, manifest)
    assert planned.write == {"day=2/b.parquet", "day=5/c.parquet"}
    assert planned.remove == {"day=2/part.parquet": "replaced", "day=4/part.parquet": "deleted"}

    fault = Fault(make_finding("outage", "fail", "day=2", "x", "It is out."))
    planned = plan(request, listing, manifest, ScanResults(faults=(fault,)))
    assert (planned.write, list(planned.remove)) == ({"day=5/c.parquet"}, ["day=4/part.parquet"])
    assert planned.holds["day=2"]["keeps"] == ["day=2/part.parquet"]
    assert manifest == before


@pytest.mark.parametrize("fault", [lambda files: files[1:], lambda files: [*files, files[0]]])
def test_a_commit_that_departs_from_its_plan_is_refused(house, monkeypatch, fault):
    house.first_night()
    before, numbered = snapshot(house.output), publish._numbered
    monkeypatch.setattr(publish, "_numbered", lambda *arguments: fault(numbered(*arguments)))
    house.land(5)
    with pytest.raises(imp.ImputeError, match="would lose or repeat rows"):
        house.night()
    assert snapshot(house.output) == before

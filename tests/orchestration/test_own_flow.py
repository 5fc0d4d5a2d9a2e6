import re

import pyarrow as pa
import pytest

from tests.orchestration.support import land
from tests.support import ROOT

pytestmark = pytest.mark.xdist_group("prefect")


def test_the_manuals_flow_goes_on_when_a_partition_is_held(launch, tmp_path, monkeypatch):
    manual = "".join(page.read_text() for page in sorted((ROOT / "docs").glob("*.md")))
    (example,) = {b for b in re.findall(r"```python\n(.*?)```", manual, re.S) if "@flow" in b}
    (tmp_path / "own.py").write_text(example)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    from own import load_sales

    source = tmp_path / "landing" / "sales"
    land(source, 1)
    assert load_sales() == ["day=1"]
    land(source, 2, price=pa.nulls(200, pa.float64()))
    land(source, 3)
    assert load_sales() == ["day=3"]
    assert load_sales() == []

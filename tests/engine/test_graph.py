import time

import pytest

from impute_dask.engine import EngineOptions, base, open_engine
from tests import servers


def compute(verb, *arguments, scheduler=None):
    totals = set()
    options = EngineOptions(scheduler=scheduler, workers=None if scheduler else 2)
    with open_engine(options, lambda _label, _done, total: totals.add(total)) as engine:
        return getattr(engine, verb)(*arguments, "Test"), totals


@pytest.mark.parametrize("count", [1, 8, 9, 64, 74, 700])
def test_items_that_share_a_task_are_combined_in_the_same_tree(monkeypatch, count):
    alone, tasks = compute("reduce", str, tuple, range(count))
    assert tasks == {count}
    monkeypatch.setattr(base, "FEW_TASKS", 12)
    monkeypatch.setattr(base, "TASKS_PER_WORKER", 1)
    shared, (tasks,) = compute("reduce", str, tuple, range(count))
    assert shared == alone
    assert tasks <= 12


def test_a_cluster_gets_few_tasks_however_many_items_there_are(scheduler):
    found, (tasks,) = compute("map", abs, range(100_000), scheduler=scheduler)
    assert found == list(range(100_000))
    assert 128 <= tasks <= 1_024


@pytest.mark.parametrize("is_local", [True, False])
def test_after_a_failure_no_task_goes_on_through_its_items(
    scheduler, tmp_path, monkeypatch, is_local
):
    def touch(item):
        if item == 0:
            while not any(tmp_path.iterdir()):
                time.sleep(0.01)
            raise ZeroDivisionError
        (tmp_path / str(item)).touch()
        time.sleep(0.05)

    def is_still():
        before = len(list(tmp_path.iterdir()))
        time.sleep(0.5)
        return before == len(list(tmp_path.iterdir()))

    monkeypatch.setattr(base, "FEW_TASKS", 2)
    monkeypatch.setattr(base, "TASKS_PER_WORKER", 1)
    with pytest.raises(ZeroDivisionError):
        compute("map", touch, range(1024), scheduler=None if is_local else scheduler)
    servers.wait_until(is_still)
    assert 0 < len(list(tmp_path.iterdir())) < 512

import pytest

from impute_dask.engine import EngineOptions, base, open_engine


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
    monkeypatch.setattr(base, "TASKS_A_WORKER", 1)
    shared, (tasks,) = compute("reduce", str, tuple, range(count))
    assert shared == alone
    assert tasks <= 12


def test_a_cluster_gets_few_tasks_however_many_items_there_are(scheduler):
    found, (tasks,) = compute("map", abs, range(100_000), scheduler=scheduler)
    assert found == list(range(100_000))
    assert 128 <= tasks <= 1_024

import os
import pickle
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import cloudpickle
import numpy as np
import pyarrow as pa
import pytest
from distributed import Client
from distributed import protocol as dask_protocol

import impute_dask as imp
from impute_dask.engine import Engine, EngineOptions, open_engine
from impute_dask.engine.collection import CollectionEngine
from impute_dask.engine.serialization import Shared, deserialize, serialize
from impute_dask.io import dataset
from impute_dask.methods import built_in
from impute_dask.recipe.schema import method_class
from impute_dask.testing import tables
from tests.servers import wait_until


def lazy_model(caches, quiet_in=None):
    """An object that gains an attribute in the middle of being pickled, so many times.

    That is what a pickler sees when another thread reads a cached property.
    """

    # Nested, so that workers get the classes by value.
    class Model:
        pass

    class Interruption:
        def __getstate__(self):
            if os.getpid() != quiet_in and self.filled < caches:
                self.filled += 1
                setattr(self.model, f"cache_{self.filled}", self.filled)
            return vars(self)

    model, interruption = Model(), Interruption()
    interruption.model, interruption.filled = model, 0
    model.interruption, model.slope = interruption, 2
    return model


def reduce_on(scheduler, kind, function, combine):
    """Dask may wait for ever on what a worker failed to pickle. Closing the client ends that."""
    with ThreadPoolExecutor(1) as pool, ExitStack() as stack:
        if kind == "frame":
            stack.enter_context(Client(scheduler))
            engine = CollectionEngine()
        else:
            options = EngineOptions(scheduler=scheduler)
            engine = stack.enter_context(open_engine(options, lambda *_: None))
        outcome = pool.submit(engine.reduce, function, combine, range(20), "Test")
        wait_until(outcome.done)
        return outcome.result()


@pytest.mark.parametrize("kind", ["files", "frame"])
def test_a_worker_passes_on_work_whose_caches_are_being_filled(scheduler, tmp_path, kind):
    model = lazy_model(caches=sys.maxsize, quiet_in=os.getpid())

    def predict(x):
        (tmp_path / str(os.getpid())).touch()
        while len(os.listdir(tmp_path)) < 2:  # so that both workers need the model
            time.sleep(0.01)
        return model.slope * x

    try:
        assert reduce_on(scheduler, kind, predict, sum) == 380
    finally:
        (tmp_path / "ended").touch()


@pytest.mark.parametrize("kind", ["files", "frame"])
def test_results_may_refer_to_work_whose_caches_are_being_filled(scheduler, kind):
    model = lazy_model(caches=20, quiet_in=os.getpid())
    assert reduce_on(scheduler, kind, lambda _: model, lambda parts: parts[0]).slope == 2


def test_local_processes_get_work_that_was_pickled_once():
    picklings = []

    class Counted:
        def __reduce__(self):
            picklings.append(self)
            return int, (2,)

    slope = Counted()
    with open_engine(EngineOptions(workers=2), lambda *_: None) as engine:
        engine.expect(files=10_000, size=0)
        assert engine.reduce(lambda x: slope * x, sum, range(20), "Test") == 380
    assert len(picklings) == 1


def test_an_object_that_keeps_changing_cannot_be_serialized():
    with pytest.raises(RuntimeError, match="changed size during iteration"):
        serialize(lazy_model(caches=sys.maxsize))


@pytest.mark.parametrize("protocol", [4, 5])
def test_a_serialized_value_stays_as_it_was(protocol):
    large = np.arange(60_000.0).reshape(200, 300)
    arrays = [large, large.T, large[::2], large[:0], large[0].copy()]
    value = {"arrays": arrays, "arrow": pa.array(large.ravel())}
    serialized = serialize(value)
    value["later"] = deserialize(serialized)["later"] = 1

    found = deserialize(pickle.loads(pickle.dumps(serialized, protocol)))
    assert found.keys() == {"arrays", "arrow"}
    assert found["arrow"] == value["arrow"]
    for array, expected in zip(found["arrays"], arrays, strict=True):
        np.testing.assert_array_equal(array, expected, strict=True)
        assert array.flags.writeable


def test_a_large_array_is_held_once_in_a_process():
    donors, frames = np.zeros(100_000), []
    pickled = pickle.dumps(Shared(donors), 5, buffer_callback=frames.append)
    assert len(pickled) < 1_000
    assert np.shares_memory(pickle.loads(pickled, buffers=frames).get(), donors)


def test_dask_sends_a_result_without_copying_its_large_arrays():
    donors = np.zeros(100_000)
    sent = dask_protocol.serialize(serialize({"donors": donors}), context={"pickle-protocol": 4})
    assert np.shares_memory(deserialize(dask_protocol.deserialize(*sent))["donors"], donors)


def test_threads_share_one_loaded_value_and_pass_on_the_serialized_one():
    shared, start = pickle.loads(pickle.dumps(Shared({}))), threading.Barrier(4)

    def get(_):
        start.wait()
        return shared.get()

    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(get, range(4))
    assert all(other is first for other in others)
    first["cache"] = 1
    assert pickle.loads(pickle.dumps(shared)).get() == {}


@contextmanager
def unwritten(value):
    buffers = []
    cloudpickle.dumps(value, 5, buffers.append)
    before = [bytes(buffer.raw()) for buffer in buffers]
    yield
    assert [bytes(buffer.raw()) for buffer in buffers] == before


@pytest.mark.parametrize("method", built_in())
def test_no_task_writes_into_an_array_that_it_was_given(method, tmp_path, monkeypatch):
    """Such arrays are shared with other threads, and with the bytes that other workers get."""
    compute = Engine._compute

    def checked(engine, function, combine, items, label):
        def combined(parts):
            with unwritten(parts):
                return combine(parts)

        with unwritten((function, combine)):
            return compute(engine, function, combine and combined, items, label)

    monkeypatch.setattr(Engine, "_compute", checked)
    monkeypatch.setattr(dataset, "TASK_FILES", 4)
    source = tables.write(tables.mixed_table(300), tmp_path / "in", cut_seed=1)
    steps = [{"method": method, **method_class(method).example}]
    imp.run(source, tmp_path / "out", recipe={"key": "id", "target": "label", "steps": steps})

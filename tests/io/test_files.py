import os

import pytest

import impute_dask as imp
from impute_dask.io import files
from impute_dask.io import output as publishing
from impute_dask.io.location import locate
from impute_dask.testing import tables


def test_workers_move_the_files_of_a_commit(scheduler, tmp_path, monkeypatch):
    moved, move = [], files._move
    monkeypatch.setattr(files, "MOVES_PER_TASK", 2)
    monkeypatch.setattr(files, "_move", lambda m: moved.append(str(m.target)) or move(m))
    source = tables.write(tables.mixed_table(), tmp_path / "in", cut_seed=3)
    result = imp.run(source, tmp_path / "out", method="mean", scheduler=scheduler)
    assert imp.verify(result.output).problems == []
    assert moved[-1] == f"{result.output}/manifest.json"
    assert not [target for target in moved if target.startswith(result.data)]
    assert not (tmp_path / "out/.impute-dask/staging").exists()


@pytest.mark.parametrize("tasks_done", [0, 1])
def test_the_driver_finishes_the_moves_of_workers_that_fail(tmp_path, monkeypatch, tasks_done):
    def failing(function, tasks, _label):
        list(map(function, tasks[:tasks_done]))
        raise imp.ImputeError("The connection to the Dask scheduler was lost.")

    monkeypatch.setattr(files, "MOVES_PER_TASK", 2)
    folder = locate(tmp_path)
    for name in "abcde":
        (folder / name).write(name.encode())
    files.move_all([files.Move(folder / n, folder / f"new/{n}") for n in "abcde"], failing)
    assert {p: (folder / p).read() for p in folder.files()} == {
        f"new/{n}": n.encode() for n in "abcde"
    }


def test_an_incremental_output_is_on_the_disk_before_it_is_committed(tmp_path, monkeypatch):
    flushed, fsync, output = {}, os.fsync, tmp_path / "out"

    def recording(descriptor):
        flushed[os.fstat(descriptor).st_ino] = any(output.glob(".impute-dask/journal/*"))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", recording)
    source = tables.write(tables.mixed_table(), tmp_path / "in", cut_seed=3)
    imp.run(source, output, method="mean", incremental=True)
    is_late = {p.name: flushed[p.stat().st_ino] for p in output.rglob("*") if p.is_file()}
    assert [name for name in is_late if is_late[name]] == ["1.json"]


def test_no_file_is_lost_to_workers_that_cannot_see_it(tmp_path, monkeypatch):
    monkeypatch.setattr(
        publishing, "move_all", lambda moves, mapper=None: mapper or files.move_all(moves)
    )
    source = tables.write(tables.mixed_table(), tmp_path / "in", cut_seed=3)
    assert imp.verify(imp.run(source, tmp_path / "out", method="mean").output).problems == []

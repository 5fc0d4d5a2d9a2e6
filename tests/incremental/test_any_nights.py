"""Whatever happens to the input between nights, each row is published once.

Set IMPUTE_DASK_TEST_NIGHTS to the number of histories for each kind of input, to search longer.
"""

import itertools
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

import impute_dask as imp
from impute_dask.io.location import Local
from tests.incremental.inputs import ROWS, Delta, Folder, x_of
from tests.support import snapshot

HISTORIES = int(os.environ.get("IMPUTE_DASK_TEST_NIGHTS", "3"))
picks = st.integers(0, 1000)


class Killed(BaseException):
    pass


def pick(items, number):
    items = list(items)
    return items[number % len(items)]


def by_id(rows):
    return {row["id"]: row for row in rows}


class Nights(RuleBasedStateMachine):
    """The rules that every kind of input has. `expected` is the plain list of rows."""

    source_class, checks = Folder, None

    @initialize(
        is_flat=st.booleans(),
        has_key=st.booleans(),
        method=st.sampled_from(["mean", "hot_deck", "locf"]),
        delta=st.booleans(),
        moves=st.booleans(),
    )
    def start(self, is_flat, has_key, method, delta, moves):
        # Without a key, a row that moves to another partition is known only by its values.
        self.moves, self.edits = has_key or moves, has_key or not moves
        self.home = Path(tempfile.mkdtemp())
        self.source, self.output = self.source_class(self.home / "in", is_flat), self.home / "out"
        self.ids, self.days = itertools.count(1), itertools.count(1)
        self.published, self.held, self.outages, self.forgotten = {}, {}, [], set()
        self.versions, self.day = {}, 0
        for _ in range(3):
            self.arrive(is_late=False, change=None)
        steps = [{"method": method, "columns": ["x"]}]
        if method == "locf" and isinstance(self, DeltaInput):  # whose files have random names
            steps[0]["order_by"] = "id"
        recipe = {"key": ["id"] * has_key, "steps": steps, "checks": self.checks}
        self.run(recipe=recipe, delta=delta or None)

    def teardown(self):
        """Every hold can be released, after which the output is exact."""
        if not hasattr(self, "home"):
            return
        try:
            self.repair_files()
            self.run()
            for _ in range(30):
                if names := self.acceptable():
                    self.accept_hold(names[0])
            assert self.held == {}
        finally:
            shutil.rmtree(self.home)

    def new_rows(self, **values):
        numbers = itertools.islice(self.ids, ROWS)
        return [{"id": i, "x": x_of(i), "version": 0, "n": i % 7} | values for i in numbers]

    def repair_files(self):
        for path in sorted(self.source.broken):
            self.source.put(path, self.source.files[path])

    def acceptable(self):
        return [name for name, hold in self.held.items() if hold["release"] in ("accept", "refit")]

    def see_input(self):
        """A run is about to list the input."""
        for row in self.source.rows():
            self.versions.setdefault(row["id"], []).append(row)

    def run(self, command=imp.run, **options):
        self.see_input()
        options |= {"incremental": True} if command is imp.run else {}
        try:
            result = command(self.source.root, self.output, workers=1, **options)
        except imp.CheckError as error:
            if error.result is None:
                return self.stopped(error)
            result = error.result
        self.held = result.manifest["held"]
        self.check()
        return result

    def stopped(self, error):
        raise error

    def read(self):
        files = [pq.ParquetFile(path) for path in (self.output / "data").rglob("*.parquet")]
        assert all(list(file.schema) == list(files[0].schema) for file in files)
        rows = [row for file in files for row in file.read().to_pylist()]
        assert len(by_id(rows)) == len(rows), "a row is there twice"
        if (self.output / "delta").exists():
            mirrored = pa.table(DeltaTable(self.output / "delta").scan().read_all()).to_pylist()
            assert sorted((r["id"], r["x"] or 0) for r in mirrored) == sorted(
                (r["id"], r["x"] or 0) for r in rows
            )
        return by_id(rows)

    def check(self):
        now, expected = self.read(), by_id(self.expected())
        assert not now.keys() & self.forgotten, "a forgotten row is back"
        assert expected.keys() & self.published.keys() <= now.keys(), "a row is lost"
        assert now.keys() <= expected.keys() | self.published.keys(), "a deleted row is back"
        if not self.held:
            assert now.keys() == expected.keys()
        for number, row in now.items():
            versions = self.versions[number] if self.held else [expected[number]]
            assert any(self.is_fill_of(row, version) for version in versions)
        for rows in self.outages:
            if all(expected.get(row["id"], {}).get("version") == 0 for row in rows):
                assert not now.keys() & by_id(rows).keys(), "an outage was released unasked"
        for hold in self.held.values():
            assert hold["release"] != "wait" or hold["waits_for"] in self.held
        assert imp.verify(self.output, workers=1).problems == []
        self.published = now

    @staticmethod
    def is_fill_of(row, source):
        observed = {name: value for name, value in source.items() if value is not None}
        return all(row.get(name, value) == value for name, value in observed.items()) and (
            row.get("extra") == source.get("extra")
        )

    @rule(is_late=st.booleans(), change=st.sampled_from([None, None, "column", "type"]))
    def arrive(self, is_late, change):
        self.day = self.day if is_late and self.is_open(self.day) else next(self.days)
        wide = {"n": 2**40} if self.source_class is Folder else {}
        values = {None: {}, "column": {"extra": "e"}, "type": wide}[change]
        self.source.append(self.day, self.new_rows(**values))

    def is_open(self, day):
        return True

    @rule()
    def outage(self):
        self.run()
        self.source.append(next(self.days), rows := self.new_rows(x=None))
        # Once enough of the column was published as missing, an outage is the baseline.
        is_baseline = any(
            row["x"] is None and row["version"]
            for versions in self.versions.values()
            for row in versions
        )
        if self.run() and not (is_baseline and rows[0]["id"] in self.published):
            self.outages.append(rows)
            self.check()

    @rule()
    def night(self):
        self.run()

    @rule()
    def idle_night(self):
        if self.run():
            before = snapshot(self.output)
            assert not self.run().changed
            assert snapshot(self.output) == before

    @precondition(lambda self: self.published)
    @rule(how=st.sampled_from(["refit", "reprocess", "overwrite"]))
    def fill_again(self, how):
        if not self.expected():
            return
        if how == "overwrite":
            self.run(overwrite=True)
        else:
            self.run(imp.reprocess, refit=how == "refit")

    @precondition(lambda self: self.acceptable())
    @rule(which=picks)
    def accept(self, which):
        self.run()
        if self.acceptable():
            self.accept_hold(pick(self.acceptable(), which))

    def accept_hold(self, name):
        # The files of one overwrite are accepted together.
        alike = (
            h
            for h in self.held.values()
            if h["run"] == self.held[name]["run"] and self.source.is_flat
        )
        files = {p: file for hold in (self.held[name], *alike) for p, file in hold["files"].items()}
        paths = [
            self.output / "held" / p if "copy" in f else self.source.root / f["source"]
            for p, f in files.items()
            if "unreadable" not in f
        ]
        ids = {i for path in paths for i in pq.ParquetFile(path).read()["id"].to_pylist()}
        self.outages = [rows for rows in self.outages if not ids & by_id(rows).keys()]
        self.run(accept=name)

    @rule(write=st.integers(0, 30))
    def kill(self, write):
        """The process dies before one of its writes, and the job is run again."""
        calls = itertools.count()

        def dying(method):
            def call(location, *arguments):
                if "/lease" not in location.url and next(calls) >= write:
                    raise Killed
                return method(location, *arguments)

            return call

        with pytest.MonkeyPatch.context() as patch, suppress(Killed, imp.CheckError):
            for name in ("write", "create", "move", "unlink", "remove", "duplicate"):
                patch.setattr(Local, name, dying(getattr(Local, name)))
            imp.run(self.source.root, self.output, incremental=True, workers=1)
        self.run()

    @rule(which=picks)
    def forget(self, which):
        self.run()
        number = pick(self.versions, which)
        if number in by_id(self.source.rows()):
            if not self.source.broken:
                with pytest.raises(imp.InputError, match="still in the input"):
                    imp.forget(self.output, where={"id": number})
            return
        try:
            done = imp.forget(self.output, where={"id": number}, workers=1)
        except imp.InputError as error:
            assert "held back" in str(error) or "No row would be left" in str(error)  # noqa: PT017
            return
        assert done.rows == (number in self.published)
        self.forgotten.add(number)
        self.published.pop(number, None)
        assert self.read().keys() == self.published.keys()
        self.run()


class Table(Nights):
    """What is done to the files of any table."""

    def expected(self):
        return self.source.rows()

    def file(self, which):
        return pick(sorted(self.source.files), which)

    @rule(which=picks, in_place=st.booleans(), how=st.sampled_from(["same", "new", "out", "fewer"]))
    def overwrite(self, which, in_place, how):
        rows = self.source.files[path := self.file(which)]
        changed = {
            "same": rows[::-1],
            "new": [row | {"x": x_of(row["id"]), "version": row["version"] + 1} for row in rows],
            "out": [row | {"x": None, "version": row["version"] + 1} for row in rows],
            "fewer": rows[1:] or rows,
        }
        is_edit = how in ("new", "out")
        self.source.rewrite(path, rows if is_edit and not self.edits else changed[how], in_place)

    @rule(which=picks, count=st.integers(2, 4))
    def compact(self, which, count):
        folder = self.source.folder_of(self.file(which))
        paths = [p for p in sorted(self.source.files) if self.source.folder_of(p) == folder]
        self.source.compact(paths[-count:])

    @precondition(lambda self: self.moves)
    @rule(one=picks, other=picks, in_place=st.booleans())
    def move_rows(self, one, other, in_place):
        files, one, other = self.source.files, self.file(one), self.file(other)
        if one != other and len(rows := files[one]) > 10:
            self.source.rewrite(other, files[other] + rows[:10], in_place)
            self.source.rewrite(one, rows[10:], in_place)

    @rule(which=picks)
    def rename(self, which):
        self.source.rename(path := self.file(which), self.source.folder_of(path))

    @rule(which=picks, how=st.sampled_from(["empty", "cut", "page"]))
    def break_file(self, which, how):
        if len(self.source.files.keys() - self.source.broken) > 1:
            if how == "empty":
                self.run()  # an empty file that was never anything else is only skipped
            self.source.damage(self.file(which), how)
            self.run()
            self.repair_files()


class Maintained(Table):
    checks = {"replaced": "drop", "deleted": "drop"}  # noqa: RUF012

    @precondition(lambda self: self.moves)
    @rule(one=picks, other=picks)
    def compact_across_partitions(self, one, other):
        self.source.compact(list(dict.fromkeys([self.file(one), self.file(other)])))

    @precondition(lambda self: self.moves)
    @rule(which=picks)
    def move_file(self, which):
        self.source.rename(
            self.file(which), "" if self.source.is_flat else f"day={next(self.days)}"
        )

    @precondition(lambda self: len(self.source.files) > 1)
    @rule(which=picks)
    def delete(self, which):
        self.source.remove(self.file(which))


class Undeclared(Maintained):
    """Stops until it is declared, and then goes on."""

    checks = {}  # noqa: RUF012

    def stopped(self, error):
        assert "{replaced: keep}" in str(error)
        assert self.read() == self.published
        return self.run(recipe={"checks": Maintained.checks})


class Expiring(Table):
    checks = {"replaced": "drop"}  # noqa: RUF012
    expired = ()

    def expected(self):
        return [row for row in self.expired if row["id"] not in self.forgotten] + self.source.rows()

    def is_open(self, day):
        return self.source.is_flat or f"day={day}" in map(self.source.folder_of, self.source.files)

    @precondition(lambda self: len(set(map(self.source.folder_of, self.source.files))) > 1)
    @rule(which=picks)
    def expire(self, which):
        self.run()
        folder = self.source.folder_of(self.file(which))
        for path in [path for path in self.source.files if self.source.folder_of(path) == folder]:
            self.expired = [*self.expired, *self.source.remove(path)]

    @rule(one=picks, other=picks)
    def compact_whole_partitions(self, one, other):
        if self.run().held:
            return
        folders = [self.source.folder_of(self.file(which)) for which in (one, other)]
        self.source.compact([p for p in self.source.files if self.source.folder_of(p) in folders])
        self.run()


class Landing(Nights):
    checks = {"replaced": "keep"}  # noqa: RUF012

    def expected(self):
        return [rows[-1] for number, rows in self.versions.items() if number not in self.forgotten]

    @rule()
    def empty(self):
        self.run()
        for path in list(self.source.files):
            self.source.remove(path)

    @precondition(lambda self: self.source.files)
    @rule(which=picks)
    def deliver_under_an_old_name(self, which):
        self.run()
        self.source.put(pick(sorted(self.source.files), which), self.new_rows())

    @precondition(lambda self: self.source.files)
    @rule(which=picks, is_copy=st.booleans())
    def deliver_again(self, which, is_copy):
        rows = self.source.files[path := pick(sorted(self.source.files), which)]
        if is_copy:
            self.source.put(self.source.new_path(self.source.folder_of(path)), rows)
        else:
            self.source.rename(path, self.source.folder_of(path))

    @rule(in_place=st.booleans())
    def outage_that_is_repaired(self, in_place):
        path = self.source.append(next(self.days), rows := self.new_rows(x=None))
        self.run()
        repaired = [row | {"x": x_of(row["id"])} for row in rows]
        self.source.rewrite(path, repaired, in_place)
        self.run()
        assert by_id(rows).keys() <= self.published.keys()


class DeltaInput(Nights):
    source_class, checks = Delta, {}

    def expected(self):
        return self.source.rows()

    def some(self, which, count):
        ids = sorted(by_id(self.source.rows()))
        return ids[which % len(ids) :][:count] if ids else [0]

    @rule(which=picks, count=st.sampled_from([1, 5, 60]))
    def delete(self, which, count):
        self.source.delete(self.some(which, count))

    @precondition(lambda self: self.edits)
    @rule(which=picks, x=st.sampled_from(["1.5", "null"]), count=st.sampled_from([1, ROWS]))
    def update(self, which, x, count):
        self.source.update(self.some(which, count), x=x, version="version + 1")

    @precondition(lambda self: self.moves)
    @rule(which=picks)
    def move_rows(self, which):
        self.source.update(self.some(which, 10), day="1")

    @rule()
    def optimize(self):
        self.source.optimize()

    @rule()
    def overwrite(self):
        self.source.append(next(self.days), self.new_rows(), mode="overwrite")


@pytest.mark.parametrize("kind", [Maintained, Expiring, Landing, Undeclared, DeltaInput])
def test_each_row_is_published_once(kind):
    run_state_machine_as_test(
        kind, settings=settings(max_examples=HISTORIES, stateful_step_count=20)
    )

import subprocess

import pytest

from impute_dask.incremental.remedies import remedies_for


def lines(partition="day=3", **hold):
    hold = {"checks": [{"check": "outage"}], "files": {}, **hold}
    remedies = remedies_for(partition, hold, "/in", "/out")
    return [remedy.command.line() for remedy in remedies if remedy.command]


def test_each_kind_of_hold_has_its_own_commands():
    assert lines(release="accept") == ["impute-dask run /in /out --incremental --accept day=3"]
    assert lines(release="refit") == ["impute-dask reprocess /in /out --refit --accept day=3"]
    assert lines(release="repair") == lines(release="wait", waits_for="day=2") == []


def test_only_copied_deliveries_can_be_discarded_and_that_comes_last():
    assert lines(release="repair", files={"day=3/a.parquet": {}}) == []
    commands = lines(release="accept", files={"day=3/a.parquet": {"copy": {}}})
    assert commands[1:] == ["impute-dask forget /out --partition held/day=3"]


@pytest.mark.parametrize("name", ["city=New York", "a='b' $HOME `c`", "line\nbreak's\\\x1b1", "é*"])
def test_a_shell_reads_the_partition_as_it_is_named(name):
    (line,) = lines(name, release="accept")
    assert line.isprintable()
    script = f'impute-dask() {{ printf %s "$6"; }}; {line}'
    assert subprocess.run(["bash", "-c", script], capture_output=True).stdout.decode() == name

import datetime

import pyarrow as pa
import pytest

from impute_dask.incremental.request import in_range
from impute_dask.table import ordering
from impute_dask.table.paths import sorted_paths, unordered

A, B = "0f8fad5b-d9cb-469f-a165-70867728950e", "7c9e6679-7425-40de-944b-e07fc1f90ae7"


@pytest.mark.parametrize(
    "ascending",
    [
        "-10|-2|.5|007|9|+10|1e3",
        "999|1,000|1,200.5",
        "9,5|10,25|1.000,5",
        "999999999999999999|1700000000000000001|1700000000000000002",
        "12/31/2023|2/9/2024|2/10/2024",
        "31.12.99|9.2.00|10.02.2000",
        "2024-1-9|2024/01/10|20240111|12 Jan 2024|Jan 13th, 2024|14-JAN-24|Thu, 1 Feb 2024",
        "2024-01-01T09:00+02:00|2024-01-01 08:00Z|2024-01-01 8:00:00.5|2024-01-01T04:00-0500",
        "1/13/2024 12:30 AM|1/13/2024 9:00 AM|1/13/2024 12:00 PM|1/13/2024 1:00 PM",
        "Dec 2023|2024-01|02/2024|Q2 2024",
        "9:30|10:00:01|1pm",
        "Jan| february|Sept.|Dec",
        "Jan 31|Feb 29|1 Apr",
        "Mon|Tuesday|Fri",
        "baseline|visit 2|visit 10",
        "7|8|8b|10",
        "018f10aa00000000|018f2aaa00000000",
    ],
)
def test_text_sorts_by_what_it_spells(ascending):
    texts = pa.array(ascending.split("|"))
    (reading, *_) = readings = ordering.readings_of(texts)
    keys = ordering.read(texts, reading).to_pylist()
    assert keys == sorted(set(keys))
    assert ordering.disagreement(texts, readings) is None


def test_blank_text_is_missing_and_an_unused_category_is_ignored():
    texts = pa.array(["29/2/2024 1:02:03", " ", None, "30/2/2024"]).dictionary_encode()
    moments = ordering.read(texts[:3], "day/month/year").to_pylist()
    assert moments == [datetime.datetime(2024, 2, 29, 1, 2, 3), None, None]
    with pytest.raises(ordering.ParseError, match="30/2/2024"):
        ordering.read(texts, "day/month/year")


@pytest.mark.parametrize("texts", ["1/2/2024|2/1/2024", "1,000|2", "Sun|Mon"])
def test_rival_readings_may_disagree(texts):
    values = pa.array(texts.split("|"))
    assert "comes before" in ordering.disagreement(values, ordering.readings_of(values))


@pytest.mark.parametrize(
    "ascending",
    [
        "y=2023/m=Dec/a|y=2024/m=Jan/a|y=2024/m=Feb/part-2|y=2024/m=Feb/part-10",
        "d=31%2F12%2F2023/a|d=1%2F1%2F2024/a|d=__HIVE_DEFAULT_PARTITION__/a",
        "t=-10/a|t=-2/a|t=0.25/a|t=0.5/a",
        "sales_Jan_eu.parquet|sales_Feb_eu.parquet|sales_Apr_eu.parquet",
        "2024-01-01-2.parquet|2024-01-01-30.parquet|2024-01-01-100.parquet",
        "part-1.2|part-1.10|part-2|part-final",
    ],
)
def test_paths_sort_by_what_they_spell(ascending):
    paths = ascending.split("|")
    assert sorted_paths(reversed(paths)) == paths
    assert not list(unordered(paths))


@pytest.mark.parametrize(
    ("names", "is_ordered"),
    [
        (f"part-00000-{A}-c000|part-00001-{B}-c000", True),
        (f"{A}-0|{A}-1", True),
        (f"d=1/{A}|d=2/{B}", True),
        (f"part-00000-{A}-c000|part-00001-{A}-c000|part-00000-{B}-c000", False),
        (f"{A.replace('-', '')}-0|{B.replace('-', '')}-0", False),
        (f"load={A}/a|load={B}/a", False),
        ("d=1-2-2024/a|d=2-1-2024/a", False),
        ("m=Jan/a|m=Feb/a|m=other/a", False),
    ],
)
def test_some_names_tell_no_order(names, is_ordered):
    assert is_ordered != bool(list(unordered([f"{name}.parquet" for name in names.split("|")])))


@pytest.mark.parametrize(
    ("names", "start", "chosen"),
    [
        ("m=Jan/a|m=Feb/a|m=Apr/a", "March", [2]),
        ("sales_Jan.parquet|sales_Feb.parquet|sales_Apr.parquet", "Feb", [1, 2]),
        ("sales_Jan.parquet|sales_Feb.parquet|sales_Apr.parquet", "sales_Feb.parquet", [1, 2]),
        ("d=31-12-2023/a|d=02-01-2024/a|d=NULL/a", "2024-01-01", [1]),
        ("d=31-12-2023/a|d=02-01-2024/a|d=01-02-2024/a", "03-01-2024", [2]),
        ("t=0.25/a|t=0.5/a", "0.3", [1]),
    ],
)
def test_a_range_follows_what_partitions_spell(names, start, chosen):
    paths = names.split("|")
    assert in_range(paths, start, None) == {paths[i] for i in chosen}

"""Finds partitions that have far fewer rows than is usual, or than they had."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from impute_dask.incremental.partitions import folder_of, partition_of
from impute_dask.incremental.plan import RunPlan
from impute_dask.incremental.request import Fault, finding
from impute_dask.storage.output.manifest import FileEntry

_RECENT, _LEAST_RECENT = 30, 3
_OF_MEDIAN, _OF_SMALL = 0.2, 0.5
"""A partition is small below this share of the median, and of the lowest tenth, so that neither
quiet weekends nor partitions that differ widely are taken for faults."""
_LEAST_USUAL_ROWS = 100


def check_volume(
    level: str, plan: RunPlan, before: Mapping[str, FileEntry], new: Mapping[str, FileEntry]
) -> Iterator[Fault]:
    if level == "ignore":
        return
    # A table without folders is one whole where files replace others.
    unit = folder_of if "" in map(folder_of, plan.remove) else partition_of
    had, has = Counter[str](), Counter[str]()
    for counts, entries in ((had, before), (has, plan.keep | dict(new))):
        for path, entry in entries.items():
            counts[unit(path)] += entry["source"]["rows"]
    recent = list(had.values())[-_RECENT:]
    usual = least = 0.0
    if len(recent) >= _LEAST_RECENT:
        usual = float(np.median(recent))
        least = min(_OF_MEDIAN * usual, _OF_SMALL * float(np.quantile(recent, 0.1)))
    for partition, name in {partition_of(path): unit(path) for path in new}.items():
        if had[name] >= _LEAST_USUAL_ROWS and has[name] < _OF_MEDIAN * had[name]:
            said = f"It has {has[name]:,} rows, and had {had[name]:,}."
        elif name not in had and usual >= _LEAST_USUAL_ROWS and has[name] < least:
            said = f"It has {has[name]:,} rows, against a usual {usual:,.0f}."
        else:
            continue
        yield Fault(finding("volume", level, partition, None, f"{said} Is it incomplete?"))

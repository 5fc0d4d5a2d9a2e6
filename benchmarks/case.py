"""One comparison: our command and a peer's function, each a whole process on the same files."""

from dataclasses import dataclass

from benchmarks.workloads import Generator


@dataclass(frozen=True)
class Case:
    name: str
    workload: Generator
    rows: int
    arguments: str
    """What follows `impute-dask run INPUT OUTPUT`."""
    peer: str | None = None
    """MODULE:FUNCTION in `benchmarks.peers`. It takes an input folder and an output file."""
    peer_rows: int | None = None
    """If the peer could not finish as many rows."""
    file_rows: int = 500_000
    scored: bool = True
    """Whether to measure the error of the fills; not for a method that changes rows."""
    label: str = ""
    """Names the dataset, which cases of the same label and size share."""

"""A sample that depends on the seed alone: each row has a random priority, and the lowest win."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from impute_dask.statistics.summary import Summary
from impute_dask.table.arrays import compact, from_slots
from impute_dask.table.batch import Batch
from impute_dask.table.hashing import seed_of, uniform
from impute_dask.threads import fan_out

Found = tuple[list[Summary], Batch]


@dataclass(frozen=True)
class Look:
    """One pass that draws rows, and may summarise all. It reads each column of a batch once."""

    columns: Sequence[str]
    share: float
    seed: int
    summarises: bool

    @classmethod
    def of(
        cls, columns: Sequence[str], rows: int, among: int, seed: int, summarises: bool
    ) -> "Look":
        """It draws a few more than `rows`, so that the lowest are among them."""
        return cls(
            columns, (rows + 6 * rows**0.5 + 10) / max(among, 1) if rows else 0, seed, summarises
        )

    def chunk(self, batch: Batch) -> Found:
        rows = np.flatnonzero(_priorities(batch, self.seed) < self.share)
        indices = from_slots(rows, pa.int64())

        def look(name: str) -> tuple[Summary | None, pa.Array]:
            array = batch[name]
            drawn = array if self.share >= 1 else compact(array.take(indices))
            return Summary.of(array) if self.summarises else None, drawn

        found = fan_out(look, self.columns)
        drawn = {name: array for name, (_, array) in zip(self.columns, found, strict=True)}
        return [summary for summary, _ in found if summary], Batch.of(drawn, batch.ordinals[rows])

    def combine(self, parts: list[Found]) -> Found:
        by_column = zip(*(summaries for summaries, _ in parts), strict=True)
        drawn = Batch.join([drawn for _, drawn in parts], self.columns)
        return list(map(Summary.merge, by_column)), drawn


def first_drawn(drawn: Batch, rows: int, columns: Sequence[str], seed: int) -> Batch:
    """The sample of so many rows, from any larger one."""
    if len(drawn) <= rows:
        return drawn
    return drawn.take(np.sort(np.argpartition(_priorities(drawn, seed), rows)[:rows]), columns)


def _priorities(batch: Batch, seed: int) -> np.ndarray:
    return uniform(batch.ordinals, seed_of(seed, "sample"))

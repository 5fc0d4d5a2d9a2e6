"""Methods that fill a gap with the value of a row drawn at random from its group."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any, Self

import numpy as np
from pydantic import Field

from impute_dask.methods.protocol.method import Grouped
from impute_dask.methods.protocol.statistical import NO_VALUE
from impute_dask.stats.data import Data
from impute_dask.stats.donor_pools import DonorPool, sample_donor_pools
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Edits, Fill, Unfilled, fallback
from impute_dask.table.stored import LazyArtifact, stored

_DEFAULT_DONORS = 100_000
_DEFAULT_CELLS = 2_000_000


@stored("decks", "levels columns donors")
class DonorPools:
    levels: list[list[LazyArtifact[DonorPool]]]
    """The pools for all of `by`, then for all but its last column, and so on."""
    columns: list[str]
    """Those that have any value, the scarcest first."""
    donors: int


class Drawn(Grouped):
    """Keeps the donors and widens a group that has none, so that a subclass only draws."""

    max_donors: int | None = Field(
        None,
        ge=1,
        le=5_000_000,
        description="Sample about so many donors, besides up to 100 for each group and column. "
        "Default: 100,000, or 2 million cells' worth in a table of more than 20 columns.",
    )
    bootstrap: bool = Field(
        False,
        description="Resample the donors first, so that imputations differ as much as the data "
        "leaves open (Rubin and Schenker, 1986). On with several imputations.",
    )

    @abstractmethod
    def draw_from(
        self, pool: DonorPool, at: np.ndarray, batch: Batch, gaps: dict[str, np.ndarray]
    ) -> list[Fill]:
        """Fill all the `gaps`. `at` is each row's group in the pool."""

    def fit(self, data: Data) -> DonorPools:
        observed = {name: s.observed for name, s in data.summaries(data.targets).items()}
        columns = sorted(filter(observed.get, observed), key=lambda name: (observed[name], name))
        donors = self.max_donors or min(_DEFAULT_DONORS, _DEFAULT_CELLS // max(len(columns), 1))
        groupings = [(by, donors if by == self.by else donors // 10) for by in self._groupings()]
        sampled = sample_donor_pools(data, columns, groupings, self.bootstrap)
        levels = [[pool for pool, level, _ in sampled if level == i] for i in range(len(groupings))]
        return DonorPools(levels, columns, sum(rows for _, _, rows in sampled))

    def apply(self, model: DonorPools, batch: Batch, context: None) -> Edits:
        gaps = {name: batch.gaps[name] for name in model.columns if name in batch.gaps}
        edits = Edits(
            [], [Unfilled(n, r, NO_VALUE) for n, r in batch.gaps.items() if n not in gaps]
        )
        for by, pools in zip(self._groupings(), model.levels, strict=True):
            matched = f"matched on {', '.join(by)} only" if by else "no donor in its group"
            reason, groups = None if by == self.by else fallback(matched), batch.groups(by)
            for artifact in pools:
                at = (pool := artifact.load()).find(groups)
                has_donor = {name: pool.has(name, at[rows]) for name, rows in gaps.items()}
                matching = {
                    name: gaps[name][mask] for name, mask in has_donor.items() if mask.any()
                }
                fills = self.draw_from(pool, at, batch, matching)
                edits.fills += [replace(fill, reason=reason) for fill in fills]
                gaps = {
                    name: gaps[name][~mask] for name, mask in has_donor.items() if not mask.all()
                }
                if not gaps:
                    return edits
        return edits

    def is_random(self) -> bool:
        return True

    def drawing(self) -> Self:
        return self.model_copy(update={"bootstrap": True})

    def diagnostics(self, model: DonorPools) -> dict[str, Any]:
        return {"holds_real_rows": model.donors}

    def passes(self, data_rows: int) -> tuple[int, int]:
        return 1, 1

    def memory(self, data_rows: int, columns: int) -> int:
        return 40 * min(data_rows * columns, (self.max_donors or 0) * columns or _DEFAULT_CELLS)

    def _groupings(self) -> list[list[str]]:
        return [self.by[:kept] for kept in range(len(self.by), -1, -1)]

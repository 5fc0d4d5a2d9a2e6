"""Methods whose best guesses blend several models of each column, by their held-out error."""

from abc import abstractmethod
from typing import Any

from impute_dask.methods.protocol.chained import Chained
from impute_dask.models.stacking.column import Budget
from impute_dask.models.stacking.stack import fit_stack
from impute_dask.models.validation import HeldOut
from impute_dask.stats.data import Data


class Blended(Chained):
    """Its draws come from a chain: cells drawn one by one would lose their ties to each other."""

    @abstractmethod
    def budget(self, rows: int) -> Budget:
        """What to try for each column of a dataset of so many rows."""

    def learn(self, data: Data) -> Any:
        return super().learn(data) if self.draw else self.learn_and_try(data)[0]

    def learn_and_try(self, data: Data) -> tuple[Any, dict[str, HeldOut]]:
        if self.draw:
            return super().learn_and_try(data)
        rows = self.sample_size(data, 400_000, 3_000, 30_000)
        return fit_stack(data, rows, self.budget(data.rows))

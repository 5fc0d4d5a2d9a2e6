import numpy as np

from impute_dask.methods.protocol.drawn import Drawn
from impute_dask.stats.donor_pools import DonorPool
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Fill


class Random(Drawn):
    """Fill each gap with an observed value of its column, drawn at random.

    It keeps a column's distribution, but weakens its relations with all others (van Buuren, 2018).
    Values come from a sample of rows, which the saved model holds.
    """

    name = "random"

    def draw_from(
        self, pool: DonorPool, at: np.ndarray, batch: Batch, gaps: dict[str, np.ndarray]
    ) -> list[Fill]:
        fills = []
        for name, rows in gaps.items():
            donors = pool.draw(name, at[rows], batch.uniform(rows, name))
            fills.append(Fill(name, rows, pool.values[name].take(donors), is_draw=True))
        return fills

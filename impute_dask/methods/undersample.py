import numpy as np

from impute_dask.methods.protocol.rebalancing import Balance, Rebalancing
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Edits


class Undersample(Rebalancing):
    """Drop random rows of the larger classes of the target. They are kept in removed/.

    For training data only. One tiny class leaves little of all the others, and a model's
    probabilities come out too high for rare classes (Dal Pozzolo et al., 2015).
    """

    name = "undersample"

    def target_sizes(self, sizes: np.ndarray) -> np.ndarray:
        return np.minimum(sizes, int(min(sizes.min() / self.ratio, sizes.max())))

    def apply(self, model: Balance, batch: Batch, context: np.ndarray) -> Edits:
        rows, classes, ranks = model.classes.random_ranks(batch, context, model.surplus < 0)
        return Edits(dropped_rows=rows[ranks >= model.target_sizes[classes]])

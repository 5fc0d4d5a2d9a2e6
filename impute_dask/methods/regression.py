from impute_dask.learning.chain.fitting import Plan
from impute_dask.learning.chain.regressions import regress
from impute_dask.methods.protocol.chained import Sampled
from impute_dask.statistics.data import Data


class Regression(Sampled):
    """Predict each column by one linear or logistic regression, without iterating.

    A missing predictor counts as its mean or mode (Buck, 1960). The fills lie exactly on the
    line, so correlations come out too strong and intervals too narrow: for inference, draw with
    `mice`.
    """

    name = "regression"

    def plan(self, data: Data) -> Plan:
        rows = self.sample_size(data, 2_000_000, 4_000, 100_000)
        return Plan(regress, 1, rows, trains_on_draws=False, is_chained=False)

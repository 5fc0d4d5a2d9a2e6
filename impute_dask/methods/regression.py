from impute_dask.methods.protocol.chained import Sampled
from impute_dask.models.chained.fitting import ChainSettings
from impute_dask.models.learners.regression import fit_regression
from impute_dask.stats.data import Data


class Regression(Sampled):
    """Predict each column by one linear or logistic regression, without iterating.

    A missing predictor counts as its mean or mode (Buck, 1960). The fills lie exactly on the
    line, so correlations come out too strong and intervals too narrow: for inference, draw with
    `mice`.
    """

    name = "regression"

    def plan(self, data: Data) -> ChainSettings:
        rows = self.sample_size(data, 2_000_000, 4_000, 100_000)
        return ChainSettings(fit_regression, 1, rows, trains_on_draws=False, is_chained=False)

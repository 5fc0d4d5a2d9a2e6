from impute_dask.methods.protocol.modelled import Composed, MaxRows
from impute_dask.models.chained.estimator import ChainedEquations, by_kind
from impute_dask.models.estimator import Estimator, SampleSize
from impute_dask.models.learners.regression import fit_regression


class Regression(Composed):
    """Predict each column by one linear or logistic regression, without iterating.

    A missing predictor counts as its mean or mode (Buck, 1960). The fills lie exactly on the
    line, so correlations come out too strong and intervals too narrow: for inference, draw with
    `mice`.
    """

    name = "regression"

    max_rows: MaxRows = None

    def estimator(self) -> Estimator:
        sample = SampleSize(self.max_rows, 2_000_000, 4_000, 100_000)
        return ChainedEquations(
            sample=sample, learner=by_kind(fit_regression), sweeps=1, is_chained=False
        )

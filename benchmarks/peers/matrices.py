"""fancyimpute, impyute and scikit-fuzzy, at their defaults."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from benchmarks.peers.frames import Peer, on_frame


def on_matrix(fill: Callable[[np.ndarray], np.ndarray]) -> Peer:
    return on_frame(lambda f: pd.DataFrame(fill(f.to_numpy(copy=True)), columns=f.columns))


def _fancyimpute(solver: str) -> Peer:
    def fill(matrix: np.ndarray) -> np.ndarray:
        import sklearn.utils

        # Its last release passes this argument under a name that scikit-learn has since dropped.
        check = sklearn.utils.check_array
        sklearn.utils.check_array = lambda X, force_all_finite=True, **options: check(
            X, **{"ensure_all_finite": force_all_finite} | options
        )
        import fancyimpute

        np.random.seed(0)
        return getattr(fancyimpute, solver)(verbose=False).fit_transform(matrix)

    return on_matrix(fill)


fancyimpute_soft_impute = _fancyimpute("SoftImpute")
fancyimpute_iterative_svd = _fancyimpute("IterativeSVD")
fancyimpute_matrix_factorization = _fancyimpute("MatrixFactorization")


@on_matrix
def impyute_em(matrix: np.ndarray) -> np.ndarray:
    np.float = float  # Its last release uses this alias, which NumPy has since dropped.
    import impyute

    np.random.seed(0)
    return impyute.em(matrix)


@on_matrix
def skfuzzy_cmeans(matrix: np.ndarray) -> np.ndarray:
    """It takes no gaps, so it clusters the mean-filled rows, into as many clusters as we do."""
    import skfuzzy

    gaps = np.isnan(matrix)
    start = np.where(gaps, np.nanmean(matrix, axis=0), matrix)
    centres, memberships, *_ = skfuzzy.cmeans(start.T, 16, 1.25, 0.003, 100, seed=0)
    return np.where(gaps, memberships.T @ centres, matrix)

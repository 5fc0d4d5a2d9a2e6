"""scikit-learn's imputers, at their defaults."""

from pathlib import Path

import pandas as pd
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer


def _fill(imputer, source: Path, target: Path) -> None:
    filled = imputer.set_output(transform="pandas").fit_transform(pd.read_parquet(source))
    filled.to_parquet(target, compression="zstd")


def iterative_imputer(source: Path, target: Path) -> None:
    _fill(IterativeImputer(random_state=0), source, target)


def knn_imputer(source: Path, target: Path) -> None:
    _fill(KNNImputer(n_neighbors=5), source, target)

"""scikit-learn's imputers, at their defaults. They take the numbers of a table, and no more."""

from pathlib import Path

import pandas as pd
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer


def _fill(imputer, source: Path, target: Path) -> None:
    frame = pd.read_parquet(source)
    filled = imputer.set_output(transform="pandas").fit_transform(frame.select_dtypes("number"))
    frame.assign(**filled).to_parquet(target, compression="zstd")


def iterative_imputer(source: Path, target: Path) -> None:
    _fill(IterativeImputer(random_state=0), source, target)


def iterative_imputer_once(source: Path, target: Path) -> None:
    _fill(IterativeImputer(max_iter=1, random_state=0), source, target)


def iterative_boosting(source: Path, target: Path) -> None:
    from sklearn.ensemble import HistGradientBoostingRegressor

    _fill(IterativeImputer(HistGradientBoostingRegressor(), max_iter=1), source, target)


def iterative_forest(source: Path, target: Path) -> None:
    from sklearn.ensemble import RandomForestRegressor

    forest = RandomForestRegressor(max_features="sqrt", n_jobs=-1, random_state=0)
    _fill(IterativeImputer(forest, max_iter=4), source, target)


def iterative_network(source: Path, target: Path) -> None:
    from sklearn.neural_network import MLPRegressor

    _fill(IterativeImputer(MLPRegressor(random_state=0), max_iter=2), source, target)


def knn_imputer(source: Path, target: Path) -> None:
    _fill(KNNImputer(n_neighbors=5), source, target)

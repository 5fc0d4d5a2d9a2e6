"""Scores each way of handling gaps by the model that is then trained on the table."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from sklearn import metrics
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    VotingClassifier,
)
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import LinearSVC
from threadpoolctl import threadpool_limits

from impute_dask.errors import InputError
from impute_dask.models.features import Feature, Features
from impute_dask.table.arrays import contiguous, working
from impute_dask.table.batch import Batch

Estimator = Literal["boost", "vote"]
Treatment = Callable[[pa.Table, pa.Table], tuple[pa.Table, pa.Table]]
"""Prepares training and test rows, having learnt from the training rows alone."""
_FOLDS = 3
_MIN_CLASS_SHARE = 0.2
"""With a rarer class, the classes get balanced weights. A rule of thumb."""
_MAX_LEVELS = 250
"""scikit-learn's histogram boosting takes at most 255 categories."""
_MIN_ROWS = 20


def compare(
    table: pa.Table,
    features: Features,
    label: Feature,
    treatments: Mapping[str, Treatment],
    learner: Estimator,
    seed: int,
) -> list[dict[str, Any]]:
    """Cross-validated scores, best first. Rows without a label are left out."""
    is_class = label.levels is not None
    if learner == "vote" and not is_class:
        raise InputError(
            f"The voting ensemble predicts classes, and {label.name!r} is a number. Use "
            "--downstream boost."
        )
    labels = _matrix(Features([label]), table)[:, 0]
    table, labels = table.filter(~np.isnan(labels)), labels[~np.isnan(labels)]
    if len(labels) < 2 * _MIN_ROWS or len(np.unique(labels)) < 2 or not len(features):
        raise InputError(
            f"Too little to learn {label.name!r} from: it needs {2 * _MIN_ROWS} rows, two "
            "different values and a predictor. Leave --target out."
        )
    shares = np.unique(labels, return_counts=True)[1] / len(labels)
    is_stratified = is_class and shares.min() * len(labels) >= _FOLDS
    splitter, seed = StratifiedKFold if is_stratified else KFold, seed % 2**32
    folds = list(splitter(_FOLDS, shuffle=True, random_state=seed).split(labels, labels))
    is_imbalanced = is_class and bool(shares.min() < _MIN_CLASS_SHARE)

    def predicted(treat: Treatment | None, drop_rows: bool, kind: Estimator) -> np.ndarray | None:
        predictions = np.empty(len(labels))
        for train, test in folds:
            pair = table.take(train), table.take(test)
            train_table, test_table = treat(*pair) if treat else pair
            kept = Features([f for f in features.members if f.name in train_table.column_names])
            x, y = _matrix(kept, train_table), _matrix(Features([label]), train_table)[:, 0]
            usable = ~np.isnan(x).any(axis=1) if drop_rows else np.ones(len(x), bool)
            if usable.sum() < _MIN_ROWS or len(np.unique(y[usable])) < 2:
                return None
            informative = ~np.isnan(x[usable]).all(axis=0)
            model = _model(kind, kept.is_category[informative], is_class, is_imbalanced, seed)
            model.fit(x[usable][:, informative], y[usable])
            predictions[test] = model.predict(_matrix(kept, test_table)[:, informative])
        return predictions

    # On a sample, OpenMP's threads gain little, and on a busy machine they spin for minutes.
    with threadpool_limits(1, "openmp"):
        results = {name: predicted(treat, False, learner) for name, treat in treatments.items()}
        results["drop rows"] = predicted(None, True, learner)
        results["no imputation"] = predicted(None, False, "boost")
    rows = [{"method": name, **_scores(labels, p, is_class)} for name, p in results.items()]
    by = "balanced_accuracy" if is_class else "r2"
    return sorted(rows, key=lambda row: -row.get(by, -np.inf))


def _matrix(features: Features, table: pa.Table) -> np.ndarray:
    columns = {name: working(contiguous(table[name])) for name in features.names}
    values = features.matrix(Batch.of(columns, np.arange(len(table)))).T
    return np.where(features.is_category, np.minimum(values, _MAX_LEVELS), values)


def _model(
    kind: Estimator, is_category: Sequence[bool], is_class: bool, is_imbalanced: bool, seed: int
) -> Any:
    weights = "balanced" if is_imbalanced else None
    if kind == "boost":
        options = {"categorical_features": np.array(is_category), "random_state": seed}
        if is_class:
            return HistGradientBoostingClassifier(class_weight=weights, **options)
        return HistGradientBoostingRegressor(**options)
    levels = OneHotEncoder(handle_unknown="ignore", max_categories=32, sparse_output=False)
    numeric = make_pipeline(SimpleImputer(), StandardScaler())
    voters = [
        ("knn", KNeighborsClassifier()),
        ("svm", LinearSVC(class_weight=weights, random_state=seed)),
        ("bayes", GaussianNB()),
        ("logistic", LogisticRegression(class_weight=weights, max_iter=500)),
    ]
    encoder = make_column_transformer((levels, np.flatnonzero(is_category)), remainder=numeric)
    return make_pipeline(encoder, VotingClassifier(voters))


def _scores(labels: np.ndarray, predictions: np.ndarray | None, is_class: bool) -> dict[str, Any]:
    if predictions is None:
        return {"note": "too few rows are left to train on"}
    if not is_class:
        error = metrics.root_mean_squared_error(labels, predictions)
        return {"r2": float(metrics.r2_score(labels, predictions)), "rmse": float(error)}
    return {
        "balanced_accuracy": float(metrics.balanced_accuracy_score(labels, predictions)),
        "macro_f1": float(metrics.f1_score(labels, predictions, average="macro")),
        "accuracy": float(metrics.accuracy_score(labels, predictions)),
    }

"""Tables of floats as matrices, for the methods that have an answer in linear algebra."""

import numpy as np
import pyarrow as pa


def with_holes(matrix, share, seed=0):
    return np.where(np.random.default_rng(seed).random(matrix.shape) < share, np.nan, matrix)


def as_table(matrix):
    return pa.table({f"x{j:03}": column.copy() for j, column in enumerate(matrix.T)})


def matrix_of(ran):
    return np.column_stack([column.to_numpy() for column in ran.table.columns])


def relative_error(filled, truth, holed):
    """1 is the error of the columns' means."""
    gaps = np.isnan(holed)
    baseline = (np.nanmean(holed, axis=0) - truth)[gaps]
    return np.linalg.norm((filled - truth)[gaps]) / np.linalg.norm(baseline)

"""Small numeric datasets whose true values are known."""

import numpy as np
import pyarrow as pa


def factor_data(rows, columns=20, missing=0.1, seed=0):
    """The truth, and a copy with NaN at random."""
    rng = np.random.default_rng(seed)
    hidden = rng.normal(size=(rows, 6))
    truth = hidden @ rng.normal(size=(6, columns)) + rng.normal(0, 0.5, (rows, columns))
    truth[:, ::3] += (np.sin(2 * hidden[:, 0]) * hidden[:, 1])[:, None]
    return truth, np.where(rng.random(truth.shape) < missing, np.nan, truth)


def as_table(values):
    return pa.table({f"x{j}": pa.array(c, from_pandas=True) for j, c in enumerate(values.T.copy())})


def as_values(table):
    return np.column_stack([column.to_numpy() for column in table.columns])


def rmse(filled, truth, holed):
    return np.sqrt(np.mean((filled - truth)[np.isnan(holed)] ** 2))

"""Chooses the observed cells to hide."""

import numpy as np

from impute_dask.errors import InputError


def at_random(observed: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """`observed` and the result are masks of rows by columns."""
    return observed & (rng.random(observed.shape) < share)


def by_patterns(observed: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """Give rows the gaps of other rows, so that columns which go missing together still do."""
    holed = np.flatnonzero(~observed.all(axis=1))
    if not len(holed):
        raise InputError("The data has no gaps whose patterns could be copied. Use --hide random.")
    hidden = observed & ~observed[rng.choice(holed, len(observed))]
    # Half the rows at least stay as they are, or the commonest pattern would blank its columns.
    chance = min(share * observed.sum() / max(hidden.sum(), 1), 0.5)
    return hidden & (rng.random(len(observed)) < chance)[:, None]

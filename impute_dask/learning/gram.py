"""What a sweep needs to know of completed rows. Those of any two sets of rows add up."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Gram(NamedTuple):
    """The sufficient statistics of some rows, about the mean of the model that completed them."""

    rows: int
    sums: np.ndarray
    products: np.ndarray

    @classmethod
    def merge(cls, parts: Sequence["Gram"]) -> "Gram":
        return cls._make(sum(terms) for terms in zip(*parts, strict=True))

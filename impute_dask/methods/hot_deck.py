from typing import ClassVar

import numpy as np
from pydantic import Field

from impute_dask.methods.protocol.drawn import Drawn
from impute_dask.stats.donor_pools import DonorPool
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Fill
from impute_dask.table.literals import Names
from impute_dask.table.numbers import is_finite

_MAX_DRAWS = 20


class HotDeck(Drawn):
    """Give a row the values of one random row that matches it on the columns of `by`.

    Fills are real values that occur together, and the audit names their donor. Relations with
    columns outside `by` are weakened, and a small group uses its few donors many times (Andridge
    and Little, 2010). Donors are a sample of rows, which the saved model holds.
    """

    name = "hot_deck"
    example: ClassVar = {"by": ["region", "flag"]}

    by: Names = Field(
        [],
        description="The columns on which a donor must match, the most important first. If no "
        "row matches, the last is given up, and so on.",
    )

    def draw_from(
        self, pool: DonorPool, at: np.ndarray, batch: Batch, gaps: dict[str, np.ndarray]
    ) -> list[Fill]:
        lacks = np.zeros((len(batch), len(gaps)), bool)
        donor_lacks = np.zeros((len(pool.ordinals), len(gaps)), bool)
        for j, (name, rows) in enumerate(gaps.items()):
            lacks[rows, j], donor_lacks[:, j] = True, ~is_finite(pool.values[name])
        lacks, donor_bits = _bit_words(lacks), _bit_words(donor_lacks)

        # Rejection sampling: a row looks for one donor of all that it lacks among those of its
        # scarcest column. If it finds none, its last draw fills as many of its gaps as it can.
        donors, fills = np.full(len(batch), -1), []
        for j, (name, rows) in enumerate(gaps.items()):
            seeking = rows[(donors[rows] < 0) | donor_lacks[donors[rows], j]]
            for attempt in range(_MAX_DRAWS):
                drawn = pool.draw(name, at[seeking], batch.uniform(seeking, name, attempt))
                donors[seeking] = drawn
                if not len(seeking := seeking[(lacks[seeking] & donor_bits[drawn]).any(axis=1)]):
                    break
            values, ordinals = pool.values[name].take(donors[rows]), pool.ordinals[donors[rows]]
            fills.append(Fill(name, rows, values, donors=ordinals[:, None], is_draw=True))
        return fills


def _bit_words(masks: np.ndarray) -> np.ndarray:
    """Each row of masks as bits, 64 to a word."""
    packed = np.packbits(masks, axis=1)
    return np.pad(packed, ((0, 0), (0, -packed.shape[1] % 8))).view(np.uint64)

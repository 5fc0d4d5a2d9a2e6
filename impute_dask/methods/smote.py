from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import Field

from impute_dask.learning.class_neighbours import Classmates, gather
from impute_dask.learning.design import Design
from impute_dask.learning.features import Features
from impute_dask.methods.protocol.rebalancing import Adding, Balance
from impute_dask.statistics.data import Data
from impute_dask.statistics.lines import between
from impute_dask.statistics.ordering import commonest, ranks
from impute_dask.table import numbers
from impute_dask.table.arrays import blank, concat, is_present, patch, plain
from impute_dask.table.batch import Batch
from impute_dask.table.column import Kind
from impute_dask.table.edits import AddedRows
from impute_dask.table.hashing import seed_of, uniform
from impute_dask.table.literals import Names
from impute_dask.table.stored import Stash, stored

_MOST_DONOR_CELLS = 12_000_000
_VARIED = Kind.NUMBER, Kind.CATEGORY


@stored("smote")
class Neighbourhoods:
    design: Design
    varied: list[str]
    """The numbers and categories in which a new row may differ from its parent."""
    classes: dict[int, tuple[Stash[Classmates], int]]


class Smote(Adding):
    """Add rows of the smaller classes, each between a row and one of its nearest classmates.

    Categories take the commonest value among the neighbours (SMOTE-NC; Chawla et al., 2002). For
    training data only. It invents rows where classes overlap or have outliers, and distorts a
    model's probabilities. The saved model holds real rows.
    """

    name = "smote"

    k: int = Field(5, ge=1, le=200, description="How many neighbours a partner is drawn from.")
    predictors: Names | None = Field(
        None,
        description="The columns that say which rows are near, and that new rows vary in. "
        "Default: all that are safe to. Others are copied from the parent.",
    )
    scale: bool = Field(True, description="Measure each number in its standard deviations.")
    max_donors: int = Field(
        500_000,
        ge=100,
        description="Look for neighbours in a sample of about so many rows of a class, and of at "
        "most 12 million cells.",
    )

    def fit(self, data: Data) -> Balance:
        balance = super().fit(data)
        if not balance.surplus.any():
            return balance
        features, _ = Features.sampled(data, 20_000)
        features = Features([f for f in features.members if f.name != data.target])
        design = Design.of(features)
        if not self.scale:
            design = replace(design, scales=np.ones(len(features)))
        columns = (data.columns[name] for name in features.names if name not in data.key)
        varied = [c.name for c in columns if c.kind in _VARIED and not c.is_partition]
        most = min(self.max_donors, _MOST_DONOR_CELLS // max(design.dimensions, 1))
        sizes = np.minimum(balance.classes.sizes, most) * (balance.surplus > 0)
        if not varied:
            return balance
        found = gather(data, balance.classes, sizes, design, features.names)
        return replace(balance, learnt=Neighbourhoods(design, varied, found))

    def vary(
        self, model: Balance, batch: Batch, added: AddedRows, serials: np.ndarray
    ) -> AddedRows:
        learnt: Neighbourhoods | None = model.learnt
        if learnt is None:
            return added
        features, classes = learnt.design.features, model.classes.codes(batch)[added.parents]
        choice, share = (uniform(serials, seed_of(batch.seed, use)) for use in ("partner", "share"))
        parts: dict[str, list[pa.Array]] = {name: [] for name in learnt.varied}
        partners, placed = np.empty(len(serials), np.int64), []
        for code in np.unique(classes).tolist():
            new, mates = np.flatnonzero(classes == code), learnt.classes[code][0].load()
            rows, parent = np.unique(added.parents[new], return_inverse=True)
            parents = batch.take(rows, features.names)
            nearest = mates.nearest(learnt.design, parents, self.k)
            partner = nearest[parent, (choice[new] * nearest.shape[1]).astype(np.int64)]
            partners[new] = mates.ordinals[partner]
            placed.append(new)
            for j in features.positions(learnt.varied):
                name = features[j].name
                own, theirs = plain(parents[name]), mates.columns[name]
                if features[j].levels is None:
                    parts[name].append(_mix(own.take(parent), theirs.take(partner), share[new]))
                else:
                    parts[name].append(_vote(own, theirs, nearest).take(parent))
        values = {name: concat(arrays) for name, arrays in parts.items()}
        if len(placed) > 1:
            order = np.argsort(np.concatenate(placed), kind="stable")
            values = {name: array.take(order) for name, array in values.items()}
        return AddedRows(added.parents, values, partners)

    def varied_columns(self, model: Balance) -> list[str]:
        return model.learnt.varied if model.learnt else []

    def references(self) -> dict[str, list[str]]:
        return super().references() | {"predictors": self.predictors or []}

    def inputs(self, data: Data) -> list[str]:
        return [*super().inputs(data), *data.predictors]

    def diagnostics(self, model: Balance) -> dict[str, Any]:
        if model.learnt is None:
            return super().diagnostics(model) | {"varied": []}
        held = sum(rows for _, rows in model.learnt.classes.values())
        return super().diagnostics(model) | {"varied": model.learnt.varied, "holds_real_rows": held}

    def memory(self, data_rows: int, columns: int) -> int:
        return 150 * 2**20 + 28 * min(data_rows * columns, _MOST_DONOR_CELLS)


def _mix(own: pa.Array, theirs: pa.Array, share: np.ndarray) -> pa.Array:
    """A number stays as in the parent unless both rows have it."""
    both, start = numbers.is_finite(own) & numbers.is_finite(theirs), numbers.ticks(own)
    if both.all():
        return numbers.from_ticks(between(start, numbers.ticks(theirs), share), own.type)
    mixed = between(start[both], numbers.ticks(theirs)[both], share[both])
    return patch(_finite(own), np.flatnonzero(both), numbers.from_ticks(mixed, own.type))


def _vote(own: pa.Array, theirs: pa.Array, nearest: np.ndarray) -> pa.Array:
    """The neighbours' commonest value. A gap in the parent stays one."""
    votes = theirs.take(nearest.T.ravel())
    counts = numbers.is_finite(votes).reshape(nearest.T.shape)
    winners = votes.take(commonest(ranks(votes).reshape(counts.shape), counts))
    decided = np.flatnonzero(is_present(own) & counts.any(axis=0))
    return patch(_finite(own), decided, winners.take(decided))


def _finite(own: pa.Array) -> pa.Array:
    """A null among an added row's cells stands for the parent's cell, whatever that holds."""
    return blank(own, ~numbers.is_finite(own))

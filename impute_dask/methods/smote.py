from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import Field

from impute_dask.methods.protocol.rebalancing import Adding, Balance
from impute_dask.models.features import Embedding, Features
from impute_dask.models.knn.index import Queries, TopK, Tree
from impute_dask.stats.classes import Classes
from impute_dask.stats.data import Data
from impute_dask.stats.sorting import mode_index, ranks
from impute_dask.table import numbers
from impute_dask.table.arrays import concat, contiguous, decoded, is_present, patch, set_null
from impute_dask.table.batch import Batch, Kind
from impute_dask.table.edits import AddedRows
from impute_dask.table.hashing import seed_of, uniform
from impute_dask.table.literals import Names
from impute_dask.table.numbers import interpolate
from impute_dask.table.stored import LazyArtifact, stored

_MAX_DONOR_CELLS = 12_000_000
_VARIED = Kind.NUMBER, Kind.CATEGORY
_CANDIDATES = 4096
"""A search compares at least so many rows, so it is exact in a class that has no more."""


@stored("classmates", "ordinals columns tree")
class ClassIndex:
    """The rows of one class, indexed for nearest-neighbour search."""

    ordinals: np.ndarray
    columns: dict[str, pa.Array]
    tree: Tree

    def nearest(self, embedding: Embedding, batch: Batch, k: int) -> np.ndarray:
        """For each row, its k nearest others, nearest first. Fewer in a class that has fewer."""
        k, points = min(k, len(self.ordinals) - 1), _points(embedding, batch)
        if k == 0:
            return np.zeros((len(batch), 1), np.int32)
        found = TopK.empty(len(batch), k + 1)
        self.tree.search(Queries(points), np.arange(len(batch), dtype=np.int32)[:, None], found)
        is_self = self.ordinals[found.donors] == batch.ordinals[:, None]
        others = np.argsort(is_self, axis=1, kind="stable")[:, :k]
        return np.take_along_axis(found.donors, others, axis=1)


@stored("smote", "design varied classes")
class Neighbourhoods:
    embedding: Embedding
    varied: list[str]
    """The numbers and categories in which a new row may differ from its parent."""
    classes: dict[int, tuple[LazyArtifact[ClassIndex], int]]


class Smote(Adding):
    """Add rows of the smaller classes, each between a row and a near one of its class.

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
        embedding = Embedding.of(features)
        if not self.scale:
            embedding = replace(embedding, scales=np.ones(len(features)))
        columns = (data.columns[name] for name in features.names if name not in data.key)
        varied = [c.name for c in columns if c.kind in _VARIED and not c.is_partition]
        most = min(self.max_donors, _MAX_DONOR_CELLS // max(embedding.dimensions, 1))
        sizes = np.minimum(balance.classes.sizes, most) * (balance.surplus > 0)
        if not varied:
            return balance
        found = _index_classes(data, balance.classes, sizes, embedding, features.names)
        return replace(balance, fitted_model=Neighbourhoods(embedding, varied, found))

    def vary(
        self, model: Balance, batch: Batch, added: AddedRows, serials: np.ndarray
    ) -> AddedRows:
        fitted_model: Neighbourhoods | None = model.fitted_model
        if fitted_model is None:
            return added
        features, classes = (
            fitted_model.embedding.features,
            model.classes.codes(batch)[added.parents],
        )
        choice, share = (uniform(serials, seed_of(batch.seed, use)) for use in ("partner", "share"))
        parts: dict[str, list[pa.Array]] = {name: [] for name in fitted_model.varied}
        partners, positions = np.empty(len(serials), np.int64), []
        for code in np.unique(classes).tolist():
            new, index = np.flatnonzero(classes == code), fitted_model.classes[code][0].load()
            rows, parent = np.unique(added.parents[new], return_inverse=True)
            parents = batch.take(rows, features.names)
            nearest = index.nearest(fitted_model.embedding, parents, self.k)
            partner = nearest[parent, (choice[new] * nearest.shape[1]).astype(np.int64)]
            partners[new] = index.ordinals[partner]
            positions.append(new)
            for j in features.positions(fitted_model.varied):
                name = features[j].name
                parent_cells, donor_cells = decoded(parents[name]), index.columns[name]
                if features[j].levels is None:
                    parts[name].append(
                        _interpolate(
                            parent_cells.take(parent), donor_cells.take(partner), share[new]
                        )
                    )
                else:
                    parts[name].append(_vote(parent_cells, donor_cells, nearest).take(parent))
        values = {name: concat(arrays) for name, arrays in parts.items()}
        if len(positions) > 1:
            order = np.argsort(np.concatenate(positions), kind="stable")
            values = {name: array.take(order) for name, array in values.items()}
        return AddedRows(added.parents, values, partners)

    def varied_columns(self, model: Balance) -> list[str]:
        return model.fitted_model.varied if model.fitted_model else []

    def references(self) -> dict[str, list[str]]:
        return super().references() | {"predictors": self.predictors or []}

    def choose_predictors(self, default: list[str], label: str | None) -> list[str]:
        return default if self.predictors is None else self.predictors

    def inputs(self, data: Data) -> list[str]:
        return [*super().inputs(data), *data.predictors]

    def diagnostics(self, model: Balance) -> dict[str, Any]:
        if model.fitted_model is None:
            return super().diagnostics(model) | {"varied": []}
        held = sum(rows for _, rows in model.fitted_model.classes.values())
        return super().diagnostics(model) | {
            "varied": model.fitted_model.varied,
            "holds_real_rows": held,
        }

    def memory(self, data_rows: int, columns: int) -> int:
        return 150 * 2**20 + 28 * min(data_rows * columns, _MAX_DONOR_CELLS)


def _index_classes(
    data: Data, classes: Classes, sizes: np.ndarray, embedding: Embedding, columns: Sequence[str]
) -> dict[int, tuple[LazyArtifact[ClassIndex], int]]:
    """Index a seeded sample of about `sizes` rows of each class, on the workers."""
    keep, seed, shares = data.keep, data.seed, np.append(sizes / classes.sizes, 0)

    def chunk(batch: Batch) -> dict[str, pa.Table]:
        codes = classes.codes(batch)
        rows = np.flatnonzero(uniform(batch.ordinals, seed) < shares[codes])
        cells = [codes[rows].astype(np.uint64), batch.ordinals[rows]]
        cells += [decoded(batch[name].take(rows)) for name in columns]
        return {"rows": pa.table(cells, ["hash", "ordinal", *map(str, range(len(columns)))])}

    def finish(_: str, records: pa.Table) -> dict[int, tuple[LazyArtifact[ClassIndex], int]]:
        codes, found = records["hash"].to_numpy(), {}
        for code in np.unique(codes).tolist():
            ordinals, *cells = map(contiguous, records.filter(codes == code).columns[1:])
            arrays = dict(zip(columns, cells, strict=True))
            points = _points(embedding, Batch.of(arrays, ordinals.to_numpy()))
            tree = Tree.build(points, np.ones((len(points), 1), bool), _CANDIDATES)
            found[code] = keep(ClassIndex(ordinals.to_numpy(), arrays, tree)), len(points)
        return found

    found = data.shuffle(chunk, finish, [classes.label, *columns]).get("rows", [])
    return dict(sorted(pair for share in found for pair in share.items()))


def _points(embedding: Embedding, batch: Batch) -> np.ndarray:
    """A gap lies at the centre. The tree takes dimensions four at a time."""
    points = np.zeros((len(batch), -(-embedding.dimensions // 4) * 4), np.float32)
    points[:, : embedding.dimensions] = embedding.points(embedding.features.matrix(batch)).T
    return np.nan_to_num(points, copy=False)


def _interpolate(parent_cells: pa.Array, donor_cells: pa.Array, share: np.ndarray) -> pa.Array:
    """A number stays as in the parent unless both rows have it."""
    both, start = (
        numbers.is_finite(parent_cells) & numbers.is_finite(donor_cells),
        numbers.raw(parent_cells),
    )
    if both.all():
        return numbers.from_raw(
            interpolate(start, numbers.raw(donor_cells), share), parent_cells.type
        )
    between = interpolate(start[both], numbers.raw(donor_cells)[both], share[both])
    return patch(
        _finite(parent_cells), np.flatnonzero(both), numbers.from_raw(between, parent_cells.type)
    )


def _vote(parent_cells: pa.Array, donor_cells: pa.Array, nearest: np.ndarray) -> pa.Array:
    """The neighbours' commonest value. A gap in the parent stays one."""
    votes = donor_cells.take(nearest.T.ravel())
    counts = numbers.is_finite(votes).reshape(nearest.T.shape)
    winners = votes.take(mode_index(ranks(votes).reshape(counts.shape), counts))
    decided = np.flatnonzero(is_present(parent_cells) & counts.any(axis=0))
    return patch(_finite(parent_cells), decided, winners.take(decided))


def _finite(parent_cells: pa.Array) -> pa.Array:
    """A null among an added row's cells stands for the parent's cell, whatever that holds."""
    return set_null(parent_cells, ~numbers.is_finite(parent_cells))

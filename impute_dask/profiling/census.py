"""The pass over every column: its gaps and its suspected sentinels, counted on all rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from impute_dask.pipeline.fit.view import DatasetView
from impute_dask.stats import sentinels
from impute_dask.stats.sentinels import Sentinel, SentinelCounts
from impute_dask.stats.summary import Counts
from impute_dask.table.arrays import find, is_present
from impute_dask.table.batch import Batch
from impute_dask.table.numbers import is_finite
from impute_dask.table.where import Where, matches

MAX_STUDIED = 300


@dataclass(frozen=True)
class Gaps:
    """Tells the cells that are missing from those that, by the recipe, do not exist."""

    rules: Mapping[str, Where]

    def exists(self, batch: Batch, name: str) -> np.ndarray:
        return matches(self.rules.get(name, {}), batch)

    def of(self, batch: Batch, name: str) -> np.ndarray:
        missing = ~is_present(batch[name])
        return missing & self.exists(batch, name) if name in self.rules else missing

    def reads(self, names: Sequence[str]) -> list[str]:
        return [*names, *(tested for name in names for tested in self.rules.get(name, {}))]


@dataclass(frozen=True)
class Census:
    rows: int
    cells: dict[str, int]
    """For each column, the rows in which it exists."""
    missing: dict[str, int]
    sentinels: dict[str, list[Sentinel]]
    gaps: Gaps
    sample: Batch
    """Holds the columns that the survey summarised."""
    sampled_gaps: dict[str, np.ndarray]
    sampled_cells: dict[str, np.ndarray]
    """For every column, masks of the sample's rows."""

    @cached_property
    def holed(self) -> list[str]:
        """The columns with gaps, most first."""
        return sorted(filter(self.missing.get, self.missing), key=lambda n: -self.missing[n])

    @cached_property
    def studied(self) -> list[str]:
        """The columns whose gaps are compared with every other column."""
        return [n for n in self.holed if self.missing[n] < self.cells[n]][:MAX_STUDIED]

    def share(self, name: str) -> float:
        return self.missing[name] / (self.cells[name] or 1)


_Part = tuple[np.ndarray, dict[str, SentinelCounts], list[tuple[np.ndarray, np.ndarray]]]


def take_census(view: DatasetView) -> Census:
    model, names = view.bound_model.model, list(view.columns)
    gaps = Gaps({name: rule.where for name, rule in model.recipe.columns.items() if rule.where})
    assert view.known.sample is not None
    sample, summaries = view.known.sample, model.summaries
    ordinals = sample.ordinals

    def sampled(name: str) -> Counts:
        return Counts.of(sample[name].filter(is_finite(sample[name])))

    suspects = {
        name: found
        for name, column in view.columns.items()
        if name not in view.source.layout.keys
        and (found := sentinels.candidates(column, summaries.get(name), partial(sampled, name)))
    }
    read = [n for n in names if n not in summaries or summaries[n].missing or n in gaps.rules]

    def chunk(batch: Batch) -> _Part:
        at = find(ordinals, batch.ordinals)
        drawn, counts = np.flatnonzero(at >= 0), np.zeros((2, len(read)), np.int64)
        masks = np.zeros((2, len(read), len(drawn)), bool)
        for j, name in enumerate(read):
            for i, mask in enumerate((gaps.of(batch, name), gaps.exists(batch, name))):
                counts[i, j], masks[i, j] = np.count_nonzero(mask), mask[drawn]
        return counts, {n: s.count(batch[n]) for n, s in suspects.items()}, [(at[drawn], masks)]

    def combine(parts: list[_Part]) -> _Part:
        tallies = {
            name: SentinelCounts.merge([part[1][name] for part in parts]) for name in suspects
        }
        return np.sum([p[0] for p in parts], axis=0), tallies, [m for p in parts for m in p[2]]

    counts, tallies, drawn = view.reduce(chunk, combine, [*gaps.reads(read), *suspects])
    masks = np.zeros((2, len(read), len(sample)), bool)
    for at, part in drawn:
        masks[:, :, at] = part
    return Census(
        view.rows,
        dict.fromkeys(names, view.rows) | dict(zip(read, counts[1].tolist(), strict=True)),
        dict.fromkeys(names, 0) | dict(zip(read, counts[0].tolist(), strict=True)),
        {name: list(found.judge(tallies[name])) for name, found in suspects.items()},
        gaps,
        sample,
        dict(zip(read, masks[0], strict=True)),
        dict(zip(read, masks[1], strict=True)),
    )

"""`Data` for a dataset: its rows as the fitted steps leave them, computed on the engine."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any, Self, TypeVar

import numpy as np
import pyarrow as pa

from impute_dask import threads
from impute_dask.engine import Engine
from impute_dask.engine.local import LocalEngine
from impute_dask.io.artifacts import ArtifactFile
from impute_dask.io.location import Location
from impute_dask.pipeline.batch import BatchImputer
from impute_dask.pipeline.cells import Cells
from impute_dask.pipeline.fit.shuffle import SHARE_BYTES, shuffle
from impute_dask.pipeline.model import BoundModel
from impute_dask.stats.data import ArtifactStore, Data
from impute_dask.stats.summary import SamplingPass, SummariesAndSample, Summary, subsample
from impute_dask.stats.transforms import Transform, source_names, transform, transformed_names
from impute_dask.table.arrays import contiguous, decoded, find, is_present, working_type
from impute_dask.table.batch import Batch, Column
from impute_dask.table.hashing import mix
from impute_dask.table.source import BatchReader, RowIndex, Source
from impute_dask.table.stored import LazyArtifact
from impute_dask.table.where import matches

T = TypeVar("T")
R = TypeVar("R")

_JOINED_ROWS = 100_000

Filter = tuple[Callable[[Batch], np.ndarray], Sequence[str]]
"""A test of rows, and the columns that it reads."""
Shard = LazyArtifact[tuple[dict[str, pa.Array], np.ndarray]]
"""Some rows that were set aside: their columns and their ordinals."""


@dataclass(frozen=True)
class Scan:
    """The part of a view that runs on the workers: it turns a task into batches."""

    reader: BatchReader
    bound_model: BoundModel
    filters: Sequence[Filter]
    columns: Sequence[str]
    head: int | None = None
    """To read the first batch alone: how many rows are enough."""
    transforms: Mapping[str, Transform] = field(default_factory=dict)

    def keyed(self, task: Any) -> Iterator[tuple[int, Batch]]:
        """Each batch, under the ordinal of its first row."""
        for first, batch in self._unfiltered(task):
            if self.filters:
                passes = np.all([test(batch) for test, _ in self.filters], axis=0)
                batch = batch.take(np.flatnonzero(passes), self.columns)
            yield first, batch

    def joined(self, task: Any) -> Iterator[Batch]:
        """The batches of small files as one, since each call on a batch has a fixed cost."""
        pending: list[Batch] = []
        is_empty = True
        for _, batch in self.keyed(task):
            pending.append(Batch.of({name: batch[name] for name in self.columns}, batch.ordinals))
            del batch
            if len(task) == 1 or sum(map(len, pending)) >= (self.head or _JOINED_ROWS):
                yield Batch.join(pending, self.columns)
                pending, is_empty = [], False
        if pending or is_empty:
            yield Batch.join(pending or [self._empty()], self.columns)

    def streamed(self, task: Any) -> Iterator[Batch]:
        """Like `joined`, for a reader that asks for each column once, and keeps none."""
        is_edited = self.bound_model.steps or self.filters or self.transforms
        if len(task) != 1 or is_edited or _is_shards(task):
            yield from self.joined(task)
            return
        raw = None
        for raw in self.reader.batches(task):
            read = partial(self._as_read, raw.read_once(self.columns))
            yield Batch(read, np.arange(raw.first, raw.first + raw.rows))
        if raw is None:
            yield self._empty()

    def _unfiltered(self, task: Any) -> Iterator[tuple[int, Batch]]:
        if _is_shards(task):
            yield from ((0, Batch.of(*shard.load())) for shard in task)
            return
        for raw in self.reader.batches(task):
            raw = raw.head(self.head) if self.head else raw
            raw.load(source_names(self.transforms, self.columns))
            yield raw.first, transform(self.transforms, BatchImputer(raw, self.bound_model).batch())

    def _as_read(self, source: Callable[[str], Any], name: str) -> pa.Array:
        return Cells(source(name), self.bound_model).as_read(name)

    def _empty(self) -> Batch:
        def read(name: str) -> pa.Array:
            return pa.nulls(0, working_type(self.bound_model.types.get(name, pa.bool_())))

        return transform(self.transforms, Batch(read, np.zeros(0, np.int64)))


@dataclass
class StatisticsCache:
    """What earlier passes computed of one set of rows."""

    rows: int | None = None
    summaries: dict[str, Summary] = field(default_factory=dict)
    sample: Batch | None = None
    sampled: frozenset[str] = frozenset()

    def without(self, changed: Iterable[str]) -> "StatisticsCache":
        changed = set(changed)
        summaries = {name: s for name, s in self.summaries.items() if name not in changed}
        return StatisticsCache(self.rows, summaries, self.sample, self.sampled - changed)


@dataclass(frozen=True)
class InMemoryArtifact(LazyArtifact[Any]):
    """For a model that is never saved."""

    value: Any

    def load(self) -> Any:
        return self.value


@dataclass
class DatasetView(Data):
    source: Source
    engine: Engine
    bound_model: BoundModel
    cache: StatisticsCache
    staging: Location | None
    """Where shuffles spill and artifacts are stored. None keeps everything in memory."""
    label: str = "Reading"
    filters: Sequence[Filter] = ()
    subset: Sequence[Any] | None = None
    """The tasks to read instead of all the source's: some of them, or lists of shards."""
    columns: Mapping[str, Column] = field(default_factory=dict)
    targets: Sequence[str] = ()
    predictors: Sequence[str] = ()
    identifiers: Sequence[str] = ()
    transforms: Mapping[str, Transform] = field(default_factory=dict)
    seed: int = 0
    key: Sequence[str] = ()
    target: str | None = None

    @property
    def rows(self) -> int:
        if self.cache.rows is None:
            self.cache.rows = self.reduce(len, _sum, [])
        return self.cache.rows

    @property
    def row_index(self) -> RowIndex:
        return self.source.row_index

    @property
    def keep(self) -> ArtifactStore:
        folder = self.staging and self.staging / "model"
        return (lambda value: ArtifactFile.keep(folder, value)) if folder else InMemoryArtifact

    def summaries(self, columns: Iterable[str]) -> dict[str, Summary]:
        columns = list(columns)
        if unknown := [name for name in columns if name not in self.cache.summaries]:
            self.survey(unknown, sample_rows=0)
        return {name: self.cache.summaries[name] for name in columns}

    def survey(self, columns: Sequence[str], sample_rows: int) -> None:
        """Summarise the columns and draw a sample of them, in one pass."""
        columns = list(dict.fromkeys(columns))
        summaries, sample = self._sampling_pass(columns, sample_rows, with_summaries=True)
        self.cache.summaries |= dict(zip(columns, summaries, strict=True))
        self.cache.rows = summaries[0].rows if summaries else self.cache.rows
        if sample_rows:
            self.cache.sample, self.cache.sampled = sample, frozenset(columns)

    def missing_shares(self, columns: Sequence[str]) -> dict[str, float]:
        conditions = {name: self.bound_model.model.recipe.rule(name).where for name in columns}
        if not any(conditions.values()):
            summaries, model = self.summaries(columns), self.bound_model.model
            return {n: model.gaps_in(n, s) / max(s.rows, 1) for n, s in summaries.items()}

        def count(batch: Batch) -> np.ndarray:
            exists = np.array(
                [matches(where, batch, self.columns) for where in conditions.values()]
            )
            is_missing = ~np.array([is_present(batch[name]) for name in conditions])
            return np.array([np.sum(exists & is_missing, axis=1), exists.sum(axis=1)])

        tested = [name for where in conditions.values() for name in where]
        gaps, cells = self.reduce(count, _sum, [*columns, *tested])
        return dict(zip(conditions, gaps / np.maximum(cells, 1), strict=True))

    def sample(self, rows: int, columns: Sequence[str]) -> Batch:
        columns, cached = list(dict.fromkeys(columns)), self.cache.sample
        has_columns = cached is not None and self.cache.sampled >= set(columns)
        if cached is not None and has_columns and len(cached) >= min(rows, self.rows):
            return subsample(cached, rows, columns, self.bound_model.model.seed)
        return self._sampling_pass(columns, rows, with_summaries=False)[1]

    def map(self, function: Callable[[Batch], T], columns: Sequence[str]) -> dict[int, T]:
        scan = self._scan(columns)

        def run(task: Any) -> list[tuple[int, T]]:
            return [(key, function(batch)) for key, batch in scan.keyed(task)]

        return dict(pair for pairs in self.spread(run, self._tasks) for pair in pairs)

    def reduce(
        self, chunk: Callable[[Batch], T], combine: Callable[[list[T]], T], columns: Sequence[str]
    ) -> T:
        return self._reduce(self._scan(columns).joined, chunk, combine)

    def shuffle(
        self,
        chunk: Callable[[Batch], dict[str, pa.Table]],
        finish: Callable[[str, pa.Table], T],
        columns: Sequence[str],
    ) -> dict[str, list[T]]:
        scan, scratch = self._scan(columns), self.staging and self.staging / "shuffle"

        def produce(tasks: Sequence[Any]) -> Iterator[dict[str, pa.Table]]:
            return (chunk(batch) for task in tasks for batch in scan.joined(task))

        # Each sender leaves a file that each receiver opens, so senders must not grow with splits.
        senders = self.engine.runs(self._tasks)
        return shuffle(self.engine, produce, senders, finish, scratch, self.label)

    def spread(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        return self.engine.map(function, items, self.label)

    def only(self, test: Callable[[Batch], np.ndarray], columns: Sequence[str]) -> Self:
        return replace(self, filters=[*self.filters, (test, columns)], cache=StatisticsCache())

    def split(
        self, by: Sequence[str], sizes: Mapping[int, int], columns: Sequence[str]
    ) -> dict[int, Data]:
        if self.staging is None or not sizes:  # a shuffle would bring all rows to the driver
            return {group: self.only(partial(_is_in, by, group), by) for group in sizes}
        groups, keep = np.array(sorted(sizes), np.uint64), self.keep
        shard_rows = max(SHARE_BYTES // (32 * len(columns)), 1)
        shards = np.array([-(-sizes[group] // shard_rows) for group in sorted(sizes)], np.uint64)

        def chunk(batch: Batch) -> dict[str, pa.Table]:
            at = find(groups, batch.groups(by))
            batch, at = batch.take(np.flatnonzero(at >= 0), columns), at[at >= 0]
            shard = mix(batch.ordinals) % shards[at] * np.uint64(len(groups)) + at.astype(np.uint64)
            cells = [shard, batch.ordinals, *(decoded(batch[name]) for name in columns)]
            return {"rows": pa.table(cells, ["hash", "ordinal", *map(str, range(len(columns)))])}

        def store(_: str, records: pa.Table) -> dict[int, Shard]:
            stored, numbers = {}, records["hash"].to_numpy()
            for number in np.unique(numbers).tolist():
                ordinals, *cells = map(contiguous, records.filter(numbers == number).columns[1:])
                stored[number] = keep((dict(zip(columns, cells, strict=True)), ordinals.to_numpy()))
            return stored

        shares = self.shuffle(chunk, store, [*columns, *by])["rows"]
        tasks: dict[int, list[list[Shard]]] = {group: [] for group in sizes}
        for number, shard in sorted(pair for share in shares for pair in share.items()):
            tasks[int(groups[number % len(groups)])].append([shard])
        return {
            group: replace(self, subset=tasks[group], filters=(), cache=StatisticsCache(rows))
            for group, rows in sizes.items()
        }

    def of(self, batch: Batch, columns: Sequence[str]) -> Self:
        shard = InMemoryArtifact(({name: batch[name] for name in columns}, np.arange(len(batch))))
        engine = LocalEngine(threads.allowed.get(), None, None, lambda *_: None)
        cache = StatisticsCache(len(batch))
        return replace(self, engine=engine, cache=cache, staging=None, filters=(), subset=[[shard]])

    def transformed(self, transforms: Mapping[str, Transform]) -> Self:
        """With some columns on another scale, among the targets and the predictors too."""
        if not transforms:
            return self
        cache, columns = self.cache.without(transforms), dict(self.columns)
        for name, mapping in transforms.items():
            columns |= mapping.columns
            sample = self.cache.sample
            if sample is not None and name in self.cache.sampled & self.cache.summaries.keys():
                cache.sampled |= set(mapping.names)
                if summary := mapping.summary(
                    self.cache.summaries[name], partial(sample.read, name)
                ):
                    cache.summaries[name] = summary
        if cache.sample is not None:
            sample, names = transform(transforms, cache.sample), cache.sampled
            cache.sample = Batch.of({name: sample[name] for name in names}, sample.ordinals)
        targets, predictors = (
            transformed_names(transforms, n) for n in (self.targets, self.predictors)
        )
        view = replace(self, columns=columns, targets=targets, predictors=predictors)
        return replace(view, transforms=transforms, cache=cache)

    def parts(self) -> Iterator[Self]:
        start, end = 0, 2
        while start < len(self._tasks):
            yield replace(self, subset=self._tasks[start:end], cache=StatisticsCache())
            start, end = end, 4 * end

    @property
    def _tasks(self) -> Sequence[Any]:
        return self.source.tasks if self.subset is None else self.subset

    def _scan(self, columns: Sequence[str]) -> Scan:
        """Leaves out the last steps if they change nothing that is read."""
        columns, model = list(dict.fromkeys(columns)), self.bound_model.model
        read = {
            *source_names(self.transforms, columns),
            *(name for _, tested in self.filters for name in tested),
        }
        steps = len(model.steps)
        while steps and not model.affects(model.steps[steps - 1], read):
            steps -= 1
        bound_model = self.bound_model.up_to(steps)
        return Scan(self.source.layout, bound_model, self.filters, columns, None, self.transforms)

    def _reduce(
        self,
        batches: Callable[[Any], Iterator[Batch]],
        chunk: Callable[[Batch], T],
        combine: Callable[[list[T]], T],
    ) -> T:
        def run(task: Any) -> T:
            return reduce(lambda a, b: combine([a, b]), map(chunk, batches(task)))

        return self.engine.reduce(run, combine, self._tasks, self.label)

    def _sampling_pass(
        self, columns: Sequence[str], rows: int, with_summaries: bool
    ) -> SummariesAndSample:
        seed = self.bound_model.model.seed
        plan = SamplingPass.of(columns, rows, self.rows if rows else 0, seed, with_summaries)
        summaries, sample = self._reduce(self._scan(columns).streamed, plan.chunk, plan.combine)
        sample = subsample(sample, rows, columns, seed)
        if (np.diff(sample.ordinals) < 0).any():  # the shards of a group are interleaved
            sample = sample.take(np.argsort(sample.ordinals), columns)
        return summaries, sample


def _is_shards(task: Sequence[Any]) -> bool:
    return bool(task) and isinstance(task[0], LazyArtifact)


def _is_in(by: Sequence[str], group: int, batch: Batch) -> np.ndarray:
    return batch.groups(by) == group


def _sum(parts: list[T]) -> T:
    return reduce(operator.add, parts)

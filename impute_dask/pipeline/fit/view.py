"""The part of a view that runs on the workers: it turns a task into batches.

`Data` for a dataset: its rows as the fitted steps leave them, computed on the engine.
"""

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
from impute_dask.pipeline.batch import BatchImputer, Cells
from impute_dask.pipeline.fit.shuffle import shuffle
from impute_dask.pipeline.model import BoundModel
from impute_dask.stats.data import ArtifactStore, Data
from impute_dask.stats.summary import SamplingPass, SummariesAndSample, Summary, subsample
from impute_dask.table.arrays import is_present, working_type
from impute_dask.table.batch import Batch, Column
from impute_dask.table.source import BatchReader, MemorySource, RawBatch, Source
from impute_dask.table.stored import LazyArtifact
from impute_dask.table.where import matches

_JOINED_ROWS = 100_000

Filter = tuple[Callable[[Batch], np.ndarray], Sequence[str]]


@dataclass(frozen=True)
class Scan:
    reader: BatchReader
    bound_model: BoundModel
    filters: Sequence[Filter]
    columns: Sequence[str]
    head: int | None = None
    """For a look at the first batch alone: how many rows are enough."""

    def keyed(self, task: Any) -> Iterator[tuple[int, Batch]]:
        for raw in self.reader.batches(task):
            raw = raw.head(self.head) if self.head else raw
            raw.load(self.columns)
            batch = BatchImputer(raw, self.bound_model).batch()
            if self.filters:
                wanted = np.all([test(batch) for test, _ in self.filters], axis=0)
                batch = batch.take(np.flatnonzero(wanted), self.columns)
            yield raw.first, batch

    def joined(self, task: Any) -> Iterator[Batch]:
        """The batches of small files as one, since each call on a batch has a fixed cost."""
        waiting: list[Batch] = []
        is_empty = True
        for _, batch in self.keyed(task):
            waiting.append(Batch.of({name: batch[name] for name in self.columns}, batch.ordinals))
            del batch
            if len(task) == 1 or sum(map(len, waiting)) >= (self.head or _JOINED_ROWS):
                yield Batch.join(waiting, self.columns)
                waiting, is_empty = [], False
        if waiting or is_empty:
            yield Batch.join(waiting or [self._empty()], self.columns)

    def passing(self, task: Any) -> Iterator[Batch]:
        """Like `joined`, for a reader that asks for each column once, and keeps none."""
        if len(task) != 1 or self.bound_model.steps or self.filters:
            yield from self.joined(task)
            return
        raw = None
        for raw in self.reader.batches(task):
            read = partial(self._as_read, raw.passing(self.columns))
            yield Batch(read, np.arange(raw.first, raw.first + raw.rows))
        if raw is None:
            yield self._empty()

    def _as_read(self, source: Callable[[str], RawBatch], name: str) -> pa.Array:
        return Cells(source(name), self.bound_model).as_read(name)

    def _empty(self) -> Batch:
        types = (self.bound_model.types.get(name, pa.bool_()) for name in self.columns)
        arrays = [pa.nulls(0, working_type(type_)) for type_ in types]
        return Batch.of(dict(zip(self.columns, arrays, strict=True)), np.zeros(0, np.int64))


T = TypeVar("T")
R = TypeVar("R")


@dataclass
class StatisticsCache:
    """What earlier passes found out about one set of rows."""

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
    known: StatisticsCache
    staging: Location | None
    """Where shuffles spill and stashes are kept. None keeps everything in memory."""
    label: str = "Reading"
    filters: Sequence[Filter] = ()
    span: slice = field(default_factory=lambda: slice(None))
    """Which of the source's tasks are read."""
    columns: Mapping[str, Column] = field(default_factory=dict)
    targets: Sequence[str] = ()
    predictors: Sequence[str] = ()
    seed: int = 0
    key: Sequence[str] = ()
    target: str | None = None

    @property
    def rows(self) -> int:
        if self.known.rows is None:
            self.known.rows = self.reduce(len, _added, [])
        return self.known.rows

    @property
    def keep(self) -> ArtifactStore:
        folder = self.staging and self.staging / "model"
        return (lambda value: ArtifactFile.keep(folder, value)) if folder else InMemoryArtifact

    def summaries(self, columns: Iterable[str]) -> dict[str, Summary]:
        columns = list(columns)
        if unknown := [name for name in columns if name not in self.known.summaries]:
            self.survey(unknown, sample_rows=0)
        return {name: self.known.summaries[name] for name in columns}

    def survey(self, columns: Sequence[str], sample_rows: int) -> None:
        """Summarise the columns and draw a sample of them, in one pass."""
        columns = list(dict.fromkeys(columns))
        summaries, drawn = self._look(columns, sample_rows, summarises=True)
        self.known.summaries |= dict(zip(columns, summaries, strict=True))
        self.known.rows = summaries[0].rows if summaries else self.known.rows
        if sample_rows:
            self.known.sample, self.known.sampled = drawn, frozenset(columns)

    def missing_shares(self, columns: Sequence[str]) -> dict[str, float]:
        rules = {name: self.bound_model.model.recipe.rule(name).where for name in columns}

        def count(batch: Batch) -> np.ndarray:
            exists = {name: matches(where, batch) for name, where in rules.items()}
            return np.array(
                [(np.sum(e & ~is_present(batch[n])), e.sum()) for n, e in exists.items()]
            )

        if not any(rules.values()):
            return {n: s.missing / max(s.rows, 1) for n, s in self.summaries(columns).items()}
        tested = [name for where in rules.values() for name in where]
        counts = self.reduce(count, _added, [*columns, *tested])
        return {
            name: gaps / max(cells, 1) for name, (gaps, cells) in zip(rules, counts, strict=True)
        }

    def sample(self, rows: int, columns: Sequence[str]) -> Batch:
        columns, known = list(dict.fromkeys(columns)), self.known
        if (
            known.sample is not None
            and known.sampled >= set(columns)
            and len(known.sample) >= min(rows, self.rows)
        ):
            return subsample(known.sample, rows, columns, self.bound_model.model.seed)
        return self._look(columns, rows, summarises=False)[1]

    def map(self, function: Callable[[Batch], T], columns: Sequence[str]) -> dict[int, T]:
        scan = self._scan(columns)

        def task(item: Any) -> list[tuple[int, T]]:
            return [(key, function(batch)) for key, batch in scan.keyed(item)]

        return dict(
            pair
            for pairs in self.engine.map(task, self.source.tasks[self.span], self.label)
            for pair in pairs
        )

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
        # Each sender leaves a file that each receiver opens, so senders must not grow with splits.
        runs = self.engine.runs(self.source.tasks[self.span])

        def produce(run: Sequence[Any]) -> Iterator[dict[str, pa.Table]]:
            return (chunk(batch) for task in run for batch in scan.joined(task))

        return shuffle(self.engine, produce, runs, finish, scratch, self.label)

    def spread(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        return self.engine.map(function, items, self.label)

    def only(self, test: Callable[[Batch], np.ndarray], columns: Sequence[str]) -> Self:
        return replace(self, filters=[*self.filters, (test, columns)], known=StatisticsCache())

    def of(self, batch: Batch, columns: Sequence[str]) -> Self:
        source = MemorySource(pa.table({name: batch[name] for name in columns}))
        model = replace(self.bound_model.model, steps=[])
        return replace(
            self,
            source=source,
            engine=LocalEngine(threads.allowed.get(), None, None, lambda *_: None),
            bound_model=BoundModel(model, source.types, source.row_index, is_surveyed=False),
            known=StatisticsCache(len(batch)),
            staging=None,
            filters=(),
            span=slice(None),
        )

    def parts(self) -> Iterator[Self]:
        start, end = 0, 2
        while start < len(self.source.tasks):
            yield replace(self, span=slice(start, end), known=StatisticsCache())
            start, end = end, 4 * end

    def _scan(self, columns: Sequence[str]) -> Scan:
        """Leaves out the last steps if they change nothing that is read."""
        columns, model = list(dict.fromkeys(columns)), self.bound_model.model
        read = {*columns, *(name for _, tested in self.filters for name in tested)}
        steps = list(model.steps)
        while steps and not (
            read.intersection(steps[-1].targets)
            or steps[-1].indicated
            or model.recipe.steps[steps[-1].number].changes_rows
        ):
            steps.pop()
        bound_model = self.bound_model
        if len(steps) < len(model.steps):
            bound_model = replace(bound_model, model=replace(model, steps=steps))
        return Scan(self.source.layout, bound_model, self.filters, columns)

    def _reduce(
        self,
        batches: Callable[[Any], Iterator[Batch]],
        chunk: Callable[[Batch], T],
        combine: Callable[[list[T]], T],
    ) -> T:
        def task(item: Any) -> T:
            return reduce(lambda a, b: combine([a, b]), map(chunk, batches(item)))

        return self.engine.reduce(task, combine, self.source.tasks[self.span], self.label)

    def _look(self, columns: Sequence[str], rows: int, summarises: bool) -> SummariesAndSample:
        look = SamplingPass.of(
            columns, rows, self.rows if rows else 0, self.bound_model.model.seed, summarises
        )
        summaries, drawn = self._reduce(self._scan(columns).passing, look.chunk, look.combine)
        return summaries, subsample(drawn, rows, columns, self.bound_model.model.seed)


def _added(parts: list[T]) -> T:
    return reduce(operator.add, parts)

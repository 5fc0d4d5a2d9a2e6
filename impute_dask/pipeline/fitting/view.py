"""`Data` for a dataset: its rows as the fitted steps leave them, computed on the engine."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, Self, TypeVar

import numpy as np
import pyarrow as pa

from impute_dask import threads
from impute_dask.engine import Engine
from impute_dask.engine.local import LocalEngine
from impute_dask.pipeline.fitted.program import Program
from impute_dask.pipeline.fitting.scan import Filter, Scan
from impute_dask.pipeline.fitting.shuffle import shuffle
from impute_dask.statistics.data import Data, Keep
from impute_dask.statistics.sampling import Found, Look, first_drawn
from impute_dask.statistics.summary import Summary
from impute_dask.storage.location import Location
from impute_dask.storage.output.objects import StoredStash
from impute_dask.table.arrays import is_present
from impute_dask.table.batch import Batch
from impute_dask.table.column import Column
from impute_dask.table.memory import MemorySource
from impute_dask.table.source import Source
from impute_dask.table.stored import Stash
from impute_dask.table.where import matches

T = TypeVar("T")
R = TypeVar("R")


@dataclass
class Known:
    """What earlier passes found out about one set of rows."""

    rows: int | None = None
    summaries: dict[str, Summary] = field(default_factory=dict)
    sample: Batch | None = None
    sampled: frozenset[str] = frozenset()

    def without(self, changed: Iterable[str]) -> "Known":
        changed = set(changed)
        summaries = {name: s for name, s in self.summaries.items() if name not in changed}
        return Known(self.rows, summaries, self.sample, self.sampled - changed)


@dataclass(frozen=True)
class Held(Stash[Any]):
    """For a model that is never saved."""

    value: Any

    def load(self) -> Any:
        return self.value


@dataclass
class View(Data):
    source: Source
    engine: Engine
    program: Program
    known: Known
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
    def keep(self) -> Keep:
        folder = self.staging and self.staging / "model"
        return (lambda value: StoredStash.keep(folder, value)) if folder else Held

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
        rules = {name: self.program.model.recipe.rule(name).where for name in columns}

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
            return first_drawn(known.sample, rows, columns, self.program.model.seed)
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
        return replace(self, filters=[*self.filters, (test, columns)], known=Known())

    def of(self, batch: Batch, columns: Sequence[str]) -> Self:
        source = MemorySource(pa.table({name: batch[name] for name in columns}))
        model = replace(self.program.model, steps=[])
        return replace(
            self,
            source=source,
            engine=LocalEngine(threads.allowed.get(), None, None, lambda *_: None),
            program=Program(model, source.types, source.origins, is_surveyed=False),
            known=Known(len(batch)),
            staging=None,
            filters=(),
            span=slice(None),
        )

    def parts(self) -> Iterator[Self]:
        start, end = 0, 2
        while start < len(self.source.tasks):
            yield replace(self, span=slice(start, end), known=Known())
            start, end = end, 4 * end

    def _scan(self, columns: Sequence[str]) -> Scan:
        """Leaves out the last steps if they change nothing that is read."""
        columns, model = list(dict.fromkeys(columns)), self.program.model
        read = {*columns, *(name for _, tested in self.filters for name in tested)}
        steps = list(model.steps)
        while steps and not (
            read.intersection(steps[-1].targets)
            or steps[-1].indicated
            or model.recipe.steps[steps[-1].number].changes_rows
        ):
            steps.pop()
        program = self.program
        if len(steps) < len(model.steps):
            program = replace(program, model=replace(model, steps=steps))
        return Scan(self.source.layout, program, self.filters, columns)

    def _reduce(
        self,
        batches: Callable[[Any], Iterator[Batch]],
        chunk: Callable[[Batch], T],
        combine: Callable[[list[T]], T],
    ) -> T:
        def task(item: Any) -> T:
            return reduce(lambda a, b: combine([a, b]), map(chunk, batches(item)))

        return self.engine.reduce(task, combine, self.source.tasks[self.span], self.label)

    def _look(self, columns: Sequence[str], rows: int, summarises: bool) -> Found:
        look = Look.of(columns, rows, self.rows if rows else 0, self.program.model.seed, summarises)
        summaries, drawn = self._reduce(self._scan(columns).passing, look.chunk, look.combine)
        return summaries, first_drawn(drawn, rows, columns, self.program.model.seed)


def _added(parts: list[T]) -> T:
    return reduce(operator.add, parts)

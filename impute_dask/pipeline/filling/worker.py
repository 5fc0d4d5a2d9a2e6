"""A worker's part of the fill pass: it writes its splits to staging, and leaves a receipt."""

import base64
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypedDict

import pyarrow as pa

from impute_dask.pipeline.editing.ledger import TallyKey
from impute_dask.pipeline.editing.sheet import Sheet
from impute_dask.pipeline.filling import accounts
from impute_dask.pipeline.filling.baseline import Baseline
from impute_dask.pipeline.filling.glimpses import Glimpse, Glimpser
from impute_dask.pipeline.filling.series_digest import SeriesDigest
from impute_dask.pipeline.fitted import drift
from impute_dask.pipeline.fitted.drift import Packed, Seen
from impute_dask.pipeline.fitted.program import Program
from impute_dask.storage.checksums import checksum, fingerprint
from impute_dask.storage.location import Location
from impute_dask.storage.output.manifest import SeriesEntry, Tally
from impute_dask.storage.reading.layout import Layout, OpenSplit, Split
from impute_dask.storage.schemas import output_schema
from impute_dask.storage.writing.audit import AuditFormat
from impute_dask.storage.writing.split_writer import SplitWriter, Staged


class Receipt(TypedDict):
    """What a worker made of one split."""

    outputs: dict[str, Staged]
    rows: int
    tally: list[Tally]
    source_checksum: str | None
    source_schema: str | None
    run: str
    series: SeriesEntry | None
    seen: Packed
    glimpses: list[Glimpse]


@dataclass(frozen=True)
class Filler:
    layout: Layout
    program: Program
    staging: Location
    run: str
    baseline: Baseline | None = None
    glimpser: Glimpser | None = None

    @cached_property
    def schema(self) -> pa.Schema:
        model = self.program.model
        return output_schema(self.layout.schema, model.dropped_columns, model.added_columns)

    @cached_property
    def audit(self) -> AuditFormat:
        program, types = self.program, self.layout.types
        varied = [n for step, method in program.steps for n in method.varied_columns(step.learnt)]
        return AuditFormat(
            {n: types[n] for n in program.model.recipe.key}, {n: types[n] for n in varied}
        )

    def __call__(self, task: Sequence[Split]) -> list[Receipt]:
        name = fingerprint([(split.file.path, split.number) for split in task])
        record = self.staging / f"receipts/{name}.json"
        if receipts := self._resumed(record):
            return receipts
        for split in task:
            with self.layout.open(split) as source:
                receipts.append(self._fill(source))
        record.write(json.dumps(receipts).encode())
        return receipts

    def _resumed(self, record: Location) -> list[Receipt]:
        """The receipts of an interrupted attempt, if its files are all still there."""
        try:
            receipts: list[Receipt] = json.loads(record.read())
        except FileNotFoundError:
            return []
        for name, written in (pair for r in receipts for pair in r["outputs"].values()):
            stamp = (self.staging / f"files/{name}").stamp()
            if stamp is None or stamp.size != written["size"]:
                return []
        return receipts

    def _fill(self, source: OpenSplit) -> Receipt:
        program, own = self.program, self.layout.schemas[source.split.file.schema]
        unread = [name for name in own.names if name not in program.surveyed]
        may_fill = {name for name in program.model.filled_columns if not program.is_gapless(name)}
        tally, series = Counter[TallyKey](), SeriesDigest(program)
        seen: dict[str, Seen] = {}
        glimpses: list[Glimpse] = []
        folder, drops = self.staging / "files", program.changes_rows
        with SplitWriter(
            source, self.schema, folder, self.audit, self.run, may_fill, drops
        ) as writer:
            for batch in source.batches():
                sheet = Sheet(batch, program)
                changes, counted = sheet.finish()
                tally += counted
                series.add(batch, sheet)
                if self.baseline:
                    drift.merge(seen, self.baseline.observe(sheet))
                if self.glimpser:
                    glimpses += self.glimpser.take(sheet, changes)
                writer.write(batch, changes)
                batch.check(unread)
                del batch, sheet, changes  # or they would be held while the next is read
            writer.finish()

        schema = None
        if not writer.targets.is_identity:
            footer = source.footer.with_columns(list(source.footer.columns.values()))
            schema = base64.b64encode(footer.meta.encode()).decode()
        return {
            "outputs": writer.outputs,
            "rows": writer.rows,
            "tally": accounts.listed(tally),
            "source_checksum": checksum(source.file) if source.split.number == 0 else None,
            "source_schema": schema,
            "run": self.run,
            "series": series.entry,
            "seen": json.dumps(seen, separators=(",", ":")),
            "glimpses": glimpses,
        }

"""Gets new files ready to join an existing output, and finds the old ones that they affect."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import pyarrow as pa

from impute_dask.errors import InputError, listing
from impute_dask.pipeline import fitting
from impute_dask.pipeline.checks import finding, partition_of
from impute_dask.pipeline.program import Program
from impute_dask.pipeline.scope import Scope
from impute_dask.pipeline.series_digest import SeriesDigest
from impute_dask.pipeline.session import Session
from impute_dask.pipeline.sheet import Sheet
from impute_dask.storage.dataset import Dataset, inspect_files
from impute_dask.storage.inspection import Inspected
from impute_dask.storage.layout import Split
from impute_dask.storage.manifest import Finding, Manifest, decode_schema
from impute_dask.storage.schemas import stored_form, unify
from impute_dask.table.literals import parse


def discover(session: Session, scope: Scope) -> tuple[Dataset, list[Finding]]:
    """Read the footers that are needed. `scope.todo` loses the partitions that do not fit the
    output, and gains every file if the output's schema has to grow."""
    previous: Manifest = session.output.previous
    found, known = session.listing, decode_schema(previous["schema"])
    inspected = inspect_files(found.only(scope.todo), session.engine.map)
    findings = list({str(f): f for f in _schema_findings(session, inspected, known)}.values())
    failed = {f["partition"] for f in findings if f["status"] == "failed"}
    scope.todo = [path for path in scope.todo if partition_of(path) not in failed]

    unfit = failed | scope.holds.keys()
    others = [
        path for path in found.files if path in scope.kept and partition_of(path) not in unfit
    ]
    schemas = list(dict.fromkeys(_schema(inspected[path]) for path in scope.todo))
    grown = unify([known, *schemas], ["the output", *["a new file"] * len(schemas)])
    if [(f.name, stored_form(f.type), f.nullable) for f in grown] != [
        (f.name, stored_form(f.type), f.nullable) for f in known
    ]:
        scope.todo += [path for path in others if path not in inspected]

    wanted = set(scope.todo)
    if session.given is None:
        wanted |= {path for path in found.files if partition_of(path) not in unfit}
    elif any(step.is_series for step in session.recipe.steps):
        wanted |= set(others)
    inspected |= inspect_files(found.only(wanted - inspected.keys()), session.engine.map)
    return session.discover(
        found.only(wanted), inspected, known, decode_schema(previous["keys"])
    ), findings


def _schema(inspected: Inspected | InputError) -> pa.Schema:
    assert isinstance(inspected, Inspected)
    return pa.ipc.read_schema(pa.py_buffer(inspected.schema))


def _schema_findings(
    session: Session, inspected: Mapping[str, Inspected | InputError], known: pa.Schema
) -> Iterator[Finding]:
    keys = decode_schema(session.output.previous["keys"])
    for path, item in inspected.items():
        partition = partition_of(path)
        try:
            if isinstance(item, InputError):
                raise item
            schema = _schema(item)
            grown = unify([known, schema], ["the earlier files", "the new ones"])
            types = dict(zip(grown.names, grown.types, strict=True))
            if session.given and (wrong := fitting.misfits(session.given.model, types)):
                raise InputError(f"The model cannot read it: {'; '.join(wrong)}. Cast the columns.")
            _check_keys(session.listing.partition(path), keys, known)
        except InputError as error:
            if partition in session.accepted:
                raise InputError(f"{partition} cannot be accepted. {error}") from error
            yield finding("schema", "fail", partition, None, str(error))
            continue
        for field in known:
            if not pa.types.is_null(field.type) and stored_form(types[field.name]) != stored_form(
                field.type
            ):
                said = (
                    f"{field.name!r} is {schema.field(field.name).type}, which the output's "
                    f"{field.type} cannot hold. Accepting it rewrites all files as "
                    f"{types[field.name]}."
                )
                level = "warn" if partition in session.accepted else "fail"
                yield finding("schema", level, partition, field.name, said)
        for names, said in (
            (set(schema.names) - set(known.names), "New columns, which all files now get: {}."),
            (set(known.names) - set(schema.names), "Absent columns, which count as missing: {}."),
        ):
            if names and session.checks.drift != "ignore":
                level = "warn" if partition in session.accepted else session.checks.drift
                yield finding("schema", level, partition, None, said.format(listing(sorted(names))))


def _check_keys(found: Mapping[str, str | None], keys: pa.Schema, columns: pa.Schema) -> None:
    if (names := found.keys() - set(columns.names)) != set(keys.names):
        raise InputError(
            f"Its folders have the keys {sorted(names)}, and the output has {keys.names}. Move it."
        )
    for field in keys:
        try:
            if (text := found[field.name]) is not None:
                parse(text, field.type)
        except ValueError as error:
            raise InputError(f"Folder key {field.name}: {error}. Rename the folder.") from error


def moved_by_series(
    session: Session, scope: Scope, dataset: Dataset, program: Program
) -> list[str]:
    """The unchanged files in which a series method would now fill otherwise."""
    series = [step.number for step, method in program.steps if method.is_series]
    if not series or not session.job.incremental:
        return []
    steps = program.model.steps[: max(series) + 1]
    layout, program = dataset.layout, replace(program, model=replace(program.model, steps=steps))

    def digests(task: Sequence[Split]) -> list[tuple[str, str]]:
        found = []
        for split in task:
            digest = SeriesDigest(program)
            for batch in layout.batches([split]):
                digest.add(batch, Sheet(batch, program).edits_so_far())
            found.append((split.file.path, digest.value))
        return found

    now: dict[str, list[str]] = {}
    settled = dataset.only(scope.kept.keys() - set(scope.todo))
    for path, digest in (
        p for pairs in session.engine.map(digests, settled.tasks, "Following series") for p in pairs
    ):
        now.setdefault(path, []).append(digest)
    return [path for path, found in now.items() if found != scope.kept[path].get("series")]

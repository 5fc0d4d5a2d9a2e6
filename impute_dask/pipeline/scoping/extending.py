"""Gets new files ready to join an existing output."""

from collections.abc import Iterator, Mapping

import pyarrow as pa

from impute_dask.errors import InputError, listing
from impute_dask.pipeline.checking.checks import finding, partition_of
from impute_dask.pipeline.fitting import steps
from impute_dask.pipeline.scoping import following
from impute_dask.pipeline.scoping.scope import Scope
from impute_dask.pipeline.session import Session
from impute_dask.storage.output.manifest import Finding, Manifest, decode_schema
from impute_dask.storage.reading.dataset import Dataset, inspect_files
from impute_dask.storage.reading.inspection import Inspected
from impute_dask.storage.schemas import deserialize, stored_form, stored_forms, unify
from impute_dask.table.literals import parse


def discover(session: Session, scope: Scope) -> tuple[Dataset, list[Finding]]:
    """Read the footers that are needed. `scope.todo` loses the partitions that do not fit the
    output, and gains every file if the output's schema has to grow."""
    previous: Manifest = session.output.previous
    found, known = session.listing, decode_schema(previous["schema"])
    inspected = inspect_files(found.only(scope.todo), session.engine.map)
    findings = list(_schema_findings(session, inspected, known))
    failed = {f["partition"] for f in findings + scope.findings if f["status"] == "failed"}
    failed -= session.accepted
    scope.todo = [path for path in scope.todo if partition_of(path) not in failed]

    unfit = failed | scope.holds.keys()
    others = [
        path for path in found.files if path in scope.kept and partition_of(path) not in unfit
    ]
    schemas = list(dict.fromkeys(_schema(inspected[path]) for path in scope.todo))
    grown = unify([known, *schemas], ["the output", *["a new file"] * len(schemas)])
    if stored_forms(grown) != stored_forms(known):
        scope.todo += [path for path in others if path not in inspected]

    wanted = set(scope.todo)
    if session.given is None:
        wanted |= {path for path in found.files if partition_of(path) not in unfit}
    elif any(step.is_series for step in session.recipe.steps):
        usable = wanted | set(others)
        scope.neighbours = [path for path in found.files if path in usable]
        wanted = set(following.first_window(session, scope))
    inspected |= inspect_files(found.only(wanted - inspected.keys()), session.engine.map)
    return session.discover(
        found.only(wanted), inspected, known, decode_schema(previous["keys"])
    ), findings


def _schema(inspected: Inspected | InputError) -> pa.Schema:
    assert isinstance(inspected, Inspected)
    return deserialize(inspected.schema)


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
            if session.given and (wrong := steps.misfits(session.given.model, types)):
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

"""Checks that new files can be read, and that they fit the output's schema and its model."""

from collections import Counter
from collections.abc import Iterator, Mapping

import pyarrow as pa

from impute_dask.errors import InputError, quoted_list
from impute_dask.incremental.plan import RunPlan
from impute_dask.incremental.request import Fault, make_finding, partition_of
from impute_dask.io.inspection import FileInfo
from impute_dask.io.manifest import Release
from impute_dask.io.schemas import output_schema, renamed, stored_form, unify
from impute_dask.pipeline.fit import steps
from impute_dask.pipeline.session import Session
from impute_dask.pipeline.sources import Footers
from impute_dask.table.literals import parse


def unreadable_fault(path: str, error: InputError) -> Fault:
    finding = make_finding("schema", "fail", partition_of(path), None, str(error))
    return Fault(finding, "repair", unreadable=(path,))


def check_schemas(session: Session, plan: RunPlan, footers: Footers) -> Iterator[Fault]:
    previous, aliases = session.previous, session.recipe.aliases()
    groups: dict[tuple[str, bytes, frozenset[str]], tuple[str, FileInfo]] = {}
    for path, footer in footers.items():
        if isinstance(footer, FileInfo):
            groups.setdefault((partition_of(path), footer.schema, footer.empty), (path, footer))
        else:
            yield unreadable_fault(path, footer)
    # On a first run, the commonest schema is taken as the correct one.
    votes = Counter(schema for _, schema in {key[:2] for key in groups})
    order = sorted(
        groups.values(), key=lambda g: (len(g[1].empty | g[1].int96), -votes[g[1].schema])
    )
    known = grown = session.schema if previous else None
    # A refit on the new files alone does not depend on the earlier files' schema.
    on_model_error: Release = "repair" if session.settings.request.has_model else "refit"
    on_conflict: Release = "repair" if plan.keep or known is None else on_model_error
    for path, footer in order:
        partition = partition_of(path)
        release: Release = "repair"
        try:
            schema = renamed(aliases, footer.columns(session.listing.declared, grown), path)
            release = on_conflict
            joined = schema if grown is None else unify([grown, schema], ["another file", path])
            release = "repair"
            _refuse_for_delta(session, joined)
            if previous and known is not None:
                release = on_conflict
                keys = session.partition_keys
                _refuse_other_keys(plan.sources[path].partition, keys, known)
                release = on_model_error
                _refuse_unusable_by_model(session, plan.sources[path].partition, keys, joined)
        except InputError as error:
            finding = make_finding("schema", "fail", partition, None, str(error))
            yield Fault(finding, release, is_persistent=False, is_table_wide=not plan.keep)
            continue
        faults = [] if known is None else list(_schema_changes(session, partition, known, schema))
        yield from faults
        grown = grown if any(fault.is_failure for fault in faults) else joined


def _refuse_for_delta(session: Session, schema: pa.Schema) -> None:
    if session.writes_delta and session.previous:
        from impute_dask.io import delta

        delta.table_schema(output_schema(schema, session.previous["dropped_columns"], []), {})


def _refuse_other_keys(
    partition: Mapping[str, str | None], keys: pa.Schema, known: pa.Schema
) -> None:
    if (names := partition.keys() - set(known.names)) != set(keys.names):
        raise InputError(f"Its folders have the keys {sorted(names)}, and the output {keys.names}.")


def _refuse_unusable_by_model(
    session: Session, partition: Mapping[str, str | None], keys: pa.Schema, schema: pa.Schema
) -> None:
    for field in keys:
        try:
            if (text := partition[field.name]) is not None:
                parse(text, field.type)
        except ValueError as error:
            raise InputError(f"Folder key {field.name}: {error}.") from error
    saved = session.settings.model
    if saved and (taken := set(saved.model.added_columns) & set(schema.names)):
        raise InputError(f"The model adds {quoted_list(sorted(taken))}, which it has already.")
    if saved and (wrong := steps.misfits(saved.model, {f.name: f.type for f in schema})):
        raise InputError(f"The model cannot read it: {'; '.join(wrong)}.")


def _schema_changes(
    session: Session, partition: str, known: pa.Schema, schema: pa.Schema
) -> Iterator[Fault]:
    grown = unify([known, schema], ["the output", partition])
    for field in known:
        wider = grown.field(field.name).type
        if not pa.types.is_null(field.type) and stored_form(wider) != stored_form(field.type):
            message = (
                f"{field.name!r} is {schema.field(field.name).type}, which the output's "
                f"{field.type} cannot hold. Accepting it rewrites all files as {wider}."
            )
            yield Fault.of("schema", "fail", partition, field.name, message, is_persistent=False)
    new, absent = set(schema.names) - set(known.names), set(known.names) - set(schema.names)
    hint = " If one was dropped for good, accept that and refit."
    hint = " If one was renamed, list its new name under `aliases` in the recipe." if new else hint
    level = session.recipe.checks.drift
    for names, message in (
        (new, "New columns, which all files get and only a refit fills: {}."),
        (absent, "Absent columns, which count as missing: {}." + hint),
    ):
        if names and level != "ignore":
            text = message.format(quoted_list(sorted(names)))
            yield Fault.of("schema", level, partition, None, text, is_persistent=False)

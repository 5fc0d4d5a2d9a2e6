"""Checks that new files can be read, and that they fit the output's schema and its model."""

from collections import Counter
from collections.abc import Iterator, Mapping

import pyarrow as pa

from impute_dask.errors import InputError, quoted_list
from impute_dask.incremental.plan import RunPlan
from impute_dask.incremental.request import Fault, finding, partition_of
from impute_dask.io.dataset import Inspected
from impute_dask.io.manifest import Release, decode_schema
from impute_dask.io.schemas import deserialize, output_schema, renamed, stored_form, unify
from impute_dask.pipeline.fit import steps
from impute_dask.pipeline.session import Session
from impute_dask.pipeline.sources import Footers
from impute_dask.table.literals import parse


def unreadable(path: str, error: InputError) -> Fault:
    found = finding("schema", "fail", partition_of(path), None, str(error))
    return Fault(found, "repair", unreadable=(path,))


def check_schemas(session: Session, plan: RunPlan, footers: Footers) -> Iterator[Fault]:
    previous, aliases = session.previous, session.settings.recipe.aliases()
    groups: dict[tuple[str, bytes], str] = {}
    for path, footer in footers.items():
        if isinstance(footer, Inspected):
            groups.setdefault((partition_of(path), footer.schema), path)
        else:
            yield unreadable(path, footer)
    # On a first night, the files that have the commonest schema are the sound ones.
    votes = Counter(schema for _, schema in groups)
    known = grown = decode_schema(previous["schema"]) if previous else None
    # A new model on the new files alone needs nothing of what the earlier ones were like.
    misfit: Release = "repair" if session.settings.request.has_model else "refit"
    conflict: Release = "repair" if plan.keep or known is None else misfit
    for (partition, encoded), path in sorted(groups.items(), key=lambda item: -votes[item[0][1]]):
        release: Release = "repair"
        try:
            schema = renamed(aliases, deserialize(encoded), path)
            release = conflict
            joined = schema if grown is None else unify([grown, schema], ["another file", path])
            release = "repair"
            _refuse_for_delta(session, joined)
            if previous and known is not None:
                release = conflict
                keys = decode_schema(previous["keys"])
                _refuse_other_keys(plan.sources[path].partition, keys, known)
                release = misfit
                _refuse_misfit(session, plan.sources[path].partition, keys, joined)
        except InputError as error:
            found = finding("schema", "fail", partition, None, str(error))
            yield Fault(found, release, is_lasting=False, is_table_wide=not plan.keep)
            continue
        faults = [] if known is None else list(_changes(session, partition, known, schema))
        yield from faults
        grown = grown if any(fault.is_failure for fault in faults) else joined


def _refuse_for_delta(session: Session, schema: pa.Schema) -> None:
    if session.writes_delta and session.previous:
        from impute_dask.io import delta

        delta.table_schema(output_schema(schema, session.previous["dropped_columns"], []), {})


def _refuse_other_keys(found: Mapping[str, str | None], keys: pa.Schema, known: pa.Schema) -> None:
    if (names := found.keys() - set(known.names)) != set(keys.names):
        raise InputError(f"Its folders have the keys {sorted(names)}, and the output {keys.names}.")


def _refuse_misfit(
    session: Session, found: Mapping[str, str | None], keys: pa.Schema, schema: pa.Schema
) -> None:
    for field in keys:
        try:
            if (text := found[field.name]) is not None:
                parse(text, field.type)
        except ValueError as error:
            raise InputError(f"Folder key {field.name}: {error}.") from error
    saved = session.settings.model
    if saved and (taken := set(saved.model.added_columns) & set(schema.names)):
        raise InputError(f"The model adds {quoted_list(sorted(taken))}, which it has already.")
    if saved and (wrong := steps.misfits(saved.model, {f.name: f.type for f in schema})):
        raise InputError(f"The model cannot read it: {'; '.join(wrong)}.")


def _changes(
    session: Session, partition: str, known: pa.Schema, schema: pa.Schema
) -> Iterator[Fault]:
    grown = unify([known, schema], ["the output", partition])
    for field in known:
        wider = grown.field(field.name).type
        if not pa.types.is_null(field.type) and stored_form(wider) != stored_form(field.type):
            said = (
                f"{field.name!r} is {schema.field(field.name).type}, which the output's "
                f"{field.type} cannot hold. Accepting it rewrites all files as {wider}."
            )
            yield Fault(finding("schema", "fail", partition, field.name, said), is_lasting=False)
    new, absent = set(schema.names) - set(known.names), set(known.names) - set(schema.names)
    hint = " If one was dropped for good, accept that and refit."
    hint = " If one was renamed, list its new name under `aliases` in the recipe." if new else hint
    level = session.settings.recipe.checks.drift
    for names, said in (
        (new, "New columns, which all files get and only a refit fills: {}."),
        (absent, "Absent columns, which count as missing: {}." + hint),
    ):
        if names and level != "ignore":
            found = finding(
                "schema", level, partition, None, said.format(quoted_list(sorted(names)))
            )
            yield Fault(found, is_lasting=False)

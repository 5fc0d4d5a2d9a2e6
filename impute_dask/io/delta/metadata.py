"""A table's protocol and metadata: what is kept, what comes from the input, and what is refused."""

import json
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from uuid import uuid4

import pyarrow as pa

from impute_dask.errors import InputError, quoted_list
from impute_dask.io.delta.log import DamagedLog, DeltaLog, Json, Snapshot
from impute_dask.io.delta.target import FieldPath, TargetTable, arrow_comments, has_type, walk
from impute_dask.io.location import Location
from impute_dask.io.manifest import Manifest, decode_schema
from impute_dask.parquet.footer import SPARK_SCHEMA
from impute_dask.parquet.reader import open_reader
from impute_dask.retry import retried

Annotations = dict[str, str]
"""A table's description, properties and column comments, in one mapping so that they merge alike.
Each key is a JSON list: ["description"], ["property", NAME] or ["comment", *PATH]."""

APPEND_ONLY = "delta.appendOnly"

_ENGINE_PREFIXES = ("delta.", "spark.", "databricks.", "pipelines.")
_MAINTENANCE_PROPERTIES = {
    "delta.checkpointinterval", "delta.deletedfileretentionduration",
    "delta.enableexpiredlogcleanup", "delta.logretentionduration", "delta.targetfilesize",
}  # fmt: skip
_RULE_PREFIXES = (
    "delta.constraints.", "delta.invariants", "delta.generationExpression", "delta.identity.",
    "delta.columnMapping.",
)  # fmt: skip
"""Properties and field metadata that a writer must enforce on each row or file. We commit finished
files, so we cannot."""

_LEGACY_FEATURES = {
    "appendOnly": 2, "invariants": 2, "checkConstraints": 3, "changeDataFeed": 4,
    "generatedColumns": 4, "columnMapping": 5, "identityColumns": 6,
}  # fmt: skip
"""The writer version that implies each."""
_SUPPORTED_FEATURES = {
    *_LEGACY_FEATURES, "allowColumnDefaults", "checkpointProtection", "deletionVectors",
    "domainMetadata", "inCommitTimestamp", "timestampNtz", "typeWidening", "v2Checkpoint",
    "vacuumProtocolCheck", "variantType",
}  # fmt: skip


def refuse_unsupported(root: Location, table: Snapshot) -> None:
    if features := sorted(set(table.protocol.get("writerFeatures", [])) - _SUPPORTED_FEATURES):
        raise InputError(
            f"The Delta table {root} has the table features {quoted_list(features)}, which "
            "impute-dask cannot write. Drop them, or delete that folder, and the next run builds "
            "a new table from data/."
        )


def rules(table: Snapshot) -> list[str]:
    """The settings in use that a commit of ours could break."""
    settings = [table.properties, *(f.get("metadata") or {} for _, f in walk(table.schema))]
    names = {name for each in settings for name in each if name.startswith(_RULE_PREFIXES)}
    if not has_column_mapping(table):
        names = {name for name in names if not name.startswith("delta.columnMapping.")}
    return sorted(names)


def has_column_mapping(table: Snapshot) -> bool:
    return table.properties.get("delta.columnMapping.mode", "none").lower() != "none"


def is_enabled(table: Snapshot, name: str, default: bool = False) -> bool:
    return table.properties.get(name, str(default)).lower() == "true"


def protocol_for(table: Snapshot, target: TargetTable) -> Json:
    """The table's protocol, raised if the schema needs it and never lowered."""
    protocol = table.protocol or {"minReaderVersion": 1, "minWriterVersion": 2}
    readers, writers = protocol.get("readerFeatures", []), protocol.get("writerFeatures")
    if "timestampNtz" in readers or not has_type(target.schema, "timestamp_ntz"):
        return protocol
    if writers is None:
        version = protocol["minWriterVersion"]
        writers = [feature for feature, since in _LEGACY_FEATURES.items() if since <= version]
    if protocol["minReaderVersion"] == 2:
        readers = ["columnMapping"]
    return {
        "minReaderVersion": 3,
        "minWriterVersion": 7,
        "readerFeatures": [*readers, "timestampNtz"],
        "writerFeatures": [*writers, "timestampNtz"],
    }


def input_annotations(
    source: Location | None, manifest: Manifest, target: TargetTable, before: Annotations
) -> Annotations:
    """The annotations to copy from the input, given those that were copied `before`.

    A Delta input is authoritative. Plain files may lose their comments when they are rewritten, so
    they only add to what is known, and without the input they cannot override it.
    """
    if (table := _delta_input(source)) is not None:
        annotations = _annotations(table, inherited_only=True)
    else:
        comments = arrow_comments(decode_schema(manifest["schema"]))
        for file in list(target.files.values())[-1:]:
            comments |= _spark_comments(file.location)
        annotations = {_key("comment", *path): text for path, text in comments.items()}
        annotations = annotations | before if source is None else before | annotations
    # A column that has just arrived must get its comment, even if the input had it earlier.
    columns = {_key("comment", *path) for path, _ in walk(target.schema)}
    return {k: v for k, v in annotations.items() if k in columns or json.loads(k)[0] != "comment"}


def metadata_for(
    table: Snapshot, target: TargetTable, before: Annotations, inherited: Annotations, now: int
) -> Json:
    """The table's metadata under the target's schema, without `rules`.

    Annotations are merged three ways: each follows the input until a user edits it on the output.
    """
    merged = _annotations(table)
    for key in before.keys() | inherited.keys():
        if merged.get(key) == before.get(key):
            merged.pop(key, None)
            merged |= {key: inherited[key]} if key in inherited else {}

    dropped, schema, fields = rules(table), deepcopy(target.schema), dict(walk(table.schema))
    for path, field in walk(schema):
        old = fields.get(path, {})
        field["nullable"] |= old.get("nullable", False)
        field["metadata"] = {
            name: value
            for name, value in (old.get("metadata") or {}).items()
            if name not in (*dropped, "comment")
        }
        if (comment := merged.get(_key("comment", *path))) is not None:
            field["metadata"]["comment"] = comment
    keys = {key: json.loads(key) for key in sorted(merged)}
    properties = {keys[k][1]: merged[k] for k in keys if keys[k][0] == "property"}

    metadata = dict(table.metadata) or {
        "id": str(uuid4()),
        "format": {"provider": "parquet", "options": {}},
        "createdTime": now,
    }
    metadata.pop("description", None)
    if (description := merged.get(_key("description"))) is not None:
        metadata["description"] = description
    if schema != table.schema:
        metadata["schemaString"] = json.dumps(schema, separators=(",", ":"))
    return metadata | {
        "partitionColumns": target.keys.names,
        "configuration": {name: v for name, v in properties.items() if name not in dropped},
    }


def _key(*parts: str) -> str:
    return json.dumps(parts)


def _annotations(table: Snapshot, inherited_only: bool = False) -> Annotations:
    annotations = {_key("comment", *path): comment for path, comment in _comments(table.schema)}
    for name, value in table.properties.items():
        if not inherited_only or _is_inherited(name):
            annotations[_key("property", name)] = value
    if "description" in table.metadata:
        annotations[_key("description")] = table.metadata["description"]
    return annotations


def _is_inherited(name: str) -> bool:
    """An engine's properties change how a table is read or written, or describe its files."""
    name = name.lower()
    return name in _MAINTENANCE_PROPERTIES or not name.startswith(_ENGINE_PREFIXES)


def _comments(schema: Json) -> Iterator[tuple[FieldPath, str]]:
    for path, field in walk(schema):
        if (comment := (field.get("metadata") or {}).get("comment")) is not None:
            yield path, comment


def _delta_input(source: Location | None) -> Snapshot | None:
    with suppress(DamagedLog, OSError):
        if source is not None and (table := DeltaLog(source).latest()).version >= 0:
            return table
    return None


def _spark_comments(location: Location) -> dict[FieldPath, str]:
    """Spark keeps comments in its own copy of the schema, which has the form of Delta's."""

    def read() -> bytes:
        with location.open(fetch=False) as file:
            return (open_reader(file).metadata.metadata or {}).get(SPARK_SCHEMA, b"{}")

    try:
        return dict(_comments(json.loads(retried(read))))
    except (FileNotFoundError, pa.ArrowInvalid, ValueError, LookupError):
        return {}

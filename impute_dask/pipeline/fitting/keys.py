"""Checks that a declared key names each row once."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from impute_dask.errors import InputError
from impute_dask.pipeline.fitting.view import View
from impute_dask.table.arrays import factorize, plain, whole
from impute_dask.table.batch import Batch
from impute_dask.table.literals import as_text


def check_key(view: View, key: Sequence[str]) -> None:
    def chunk(batch: Batch) -> dict[str, pa.Table]:
        columns = [batch.groups(key), batch.ordinals, *(plain(batch[name]) for name in key)]
        return {"key": pa.table(columns, ["hash", "ordinal", *map(str, range(len(key)))])}

    def repeated(_: str, records: pa.Table) -> tuple[tuple[str, ...], int, int] | None:
        """Equal hashes only point to rows that might be equal; among billions, some are not."""
        _distinct, index = factorize(records["hash"].to_numpy())
        suspects = records.filter(np.bincount(index)[index] > 1).sort_by("hash")[:1000]
        texts = zip(
            *(as_text(whole(column)).to_pylist() for column in suspects.columns[2:]), strict=True
        )
        seen: dict[tuple[str, ...], int] = {}
        for values, ordinal in zip(texts, suspects["ordinal"].to_pylist(), strict=True):
            if seen.setdefault(values, ordinal) != ordinal:
                return values, seen[values], ordinal
        return None

    for found in view.shuffle(chunk, repeated, key).get("key", []):
        if found:
            values, origins = found[0], view.source.origins
            files, rows = origins.locate(np.array(found[1:]))
            places = [
                f"row {row} of {origins.files[f]}" for f, row in zip(files, rows, strict=True)
            ]
            spelt = ", ".join(f"{name}={value}" for name, value in zip(key, values, strict=True))
            raise InputError(
                f"The key is not unique: {spelt} is in {' and in '.join(places)}. Add a column to "
                "`key` that tells them apart, or remove the repeated rows."
            )

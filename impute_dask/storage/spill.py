"""A shuffle's records on their way from one task to another, in buckets by their hash."""

from dataclasses import dataclass
from uuid import uuid4

import numpy as np
import pyarrow as pa

from impute_dask.storage.location import Location
from impute_dask.table.hashing import mix


def bucket(records: pa.Table, bits: int) -> np.ndarray:
    """The top bits of each record's hash, so that a bucket of fewer bits is a run of these."""
    return mix(records["hash"].to_numpy()) >> np.uint64(64 - bits)


@dataclass(frozen=True)
class Spill:
    location: Location
    bits: int
    nbytes: int

    @classmethod
    def write(cls, folder: Location, records: pa.Table, bits: int) -> "Spill":
        buckets = bucket(records, bits).astype(np.uint16)
        ends = np.cumsum(np.bincount(buckets, minlength=1 << bits))
        (ordered,) = records.take(np.argsort(buckets, kind="stable")).combine_chunks().to_batches()
        location = folder / f"{uuid4().hex}.arrow"
        with location.sink() as sink, pa.ipc.new_file(sink, records.schema) as writer:
            for start, end in zip([0, *ends], ends, strict=False):
                writer.write_batch(ordered[start:end])
        return cls(location, bits, records.nbytes)

    def read(self, share: int, bits: int) -> pa.Table:
        """The buckets that overlap one of 2^bits shares."""
        first = (share << self.bits) >> bits
        with self.location.open(fetch=False) as file:
            reader = pa.ipc.open_file(file)
            wanted = range(first, first + (1 << max(self.bits - bits, 0)))
            return pa.Table.from_batches([reader.get_batch(i) for i in wanted])

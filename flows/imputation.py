"""Entry points for deployments that name a file, such as `flows/imputation.py:nightly`.

Where the package is installed, `impute_dask.orchestration.flows.nightly` needs no file at all.
"""

from impute_dask.orchestration.flows import fit, impute, nightly, reprocess

__all__ = ["fit", "impute", "nightly", "reprocess"]

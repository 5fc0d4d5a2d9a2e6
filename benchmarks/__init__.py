"""Times impute-dask beside its peers: `python -m benchmarks --help`."""

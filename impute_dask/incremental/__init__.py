"""The plan of a run: which files it writes, keeps, holds and removes."""

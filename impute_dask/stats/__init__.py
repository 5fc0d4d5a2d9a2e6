"""Statistics that are computed on each batch and then merged."""

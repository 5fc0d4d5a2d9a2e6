"""Data frames in, and the same kind out, through the pipeline's own stages."""

"""An input, from its list of files to batches."""

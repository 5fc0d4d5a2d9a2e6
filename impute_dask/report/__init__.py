"""The report of a run, and the summaries that other front ends share. All read the manifest."""

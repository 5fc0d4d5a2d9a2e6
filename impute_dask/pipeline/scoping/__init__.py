"""Which files a run writes, when an output is there already."""

"""Each module lists `CASES`, and is a suite of that name."""

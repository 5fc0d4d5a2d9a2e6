"""Each module is a suite of its name: a table's `HEADER`, and `rows(bench)` to measure them."""

"""Chained equations: one loop, and the learners that it can fit to each column."""

"""Finds the observations around each gap of a series, wherever they are stored.

A *segment* is a set of rows sorted by series and order key, and a *run* is one series' part of it.
If no two batches overlap in any series, the batches are the segments; otherwise a shuffle makes
them. Segments then exchange their `Boundaries`, from which each gets its *halo*: the observations
just outside its runs.
"""

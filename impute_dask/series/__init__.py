"""Finds the observations around each gap of a series, wherever they are stored.

A *segment* is some rows in the order of their series, and a *run* is one series' part of it. If
no two batches overlap in any series, the batches are the segments; else a shuffle makes them.
Either way, segments learn what lies beyond their runs from each other's `Edges`.
"""

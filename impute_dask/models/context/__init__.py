"""Fills from context: an entity's other rows, and other entities at the same moment."""

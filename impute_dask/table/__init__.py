"""Columns, batches and edits in Arrow and NumPy: the types that every other layer shares."""

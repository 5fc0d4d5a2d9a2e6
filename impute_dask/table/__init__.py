"""Columns, batches and edits in Arrow and NumPy: the words that every other layer shares."""

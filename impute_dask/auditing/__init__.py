"""Reads an output back: `audit`, `verify` and `restore`."""

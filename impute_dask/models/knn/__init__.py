"""Nearest-donor search, exact and indexed."""

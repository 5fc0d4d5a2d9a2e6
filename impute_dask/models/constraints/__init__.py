"""Exact linear dependencies between columns, such as change = after - before."""

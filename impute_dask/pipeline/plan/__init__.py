"""Prepares a plan for filling: reads what it needs to know, and binds a model to its files."""

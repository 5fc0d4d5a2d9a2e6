"""Supervised models of one column. Chained equations and stacks are both built from these."""

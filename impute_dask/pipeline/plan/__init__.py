"""Carries out a plan up to the commit, and plans again when a check finds a fault."""

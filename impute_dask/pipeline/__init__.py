"""The one sequence behind every front: discover, profile, fit, fill, check, publish."""

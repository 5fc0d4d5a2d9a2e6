"""The sequence that every front end runs: discover, profile, fit, fill, check, publish."""

"""The `profile` command: what is missing, where, and what predicts it."""

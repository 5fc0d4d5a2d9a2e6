"""The audit log, and the commands that read an output back: `audit`, `verify` and `restore`."""

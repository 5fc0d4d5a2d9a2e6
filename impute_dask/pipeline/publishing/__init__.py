"""The manifest and the report, and their commit."""

"""Everything that touches files: the input, the writer, audits, models and publishing."""

"""report.html. Everything on it is read from the manifest."""

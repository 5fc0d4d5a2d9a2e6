"""`evaluate`: which method suits this dataset, found by hiding cells whose values are known."""

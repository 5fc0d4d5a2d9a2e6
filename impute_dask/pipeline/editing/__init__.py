"""One batch on its way through the steps, from its gaps to its `Changes`."""

"""What a fit leaves: the model, and the model bound to one dataset."""

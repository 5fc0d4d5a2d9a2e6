"""`forget`: erases rows from an output, and whatever was made from them."""

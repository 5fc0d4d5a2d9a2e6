"""`profile`: what is missing, where, and with what."""

"""The checks that staged files must pass before the commit."""

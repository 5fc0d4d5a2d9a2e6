"""What stands between the staged files and the commit."""

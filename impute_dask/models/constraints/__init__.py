"""What makes a fill a possible value: its column's domain, and the relations of its row."""

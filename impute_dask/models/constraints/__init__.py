"""What makes a fill a possible value: its column's domain and its declared bounds."""

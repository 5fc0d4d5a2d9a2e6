"""What makes a fill a possible value: its column's domain, declared bounds and exact identities."""

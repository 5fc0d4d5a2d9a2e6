"""What people would run instead. A peer writes only the data, with zstd."""

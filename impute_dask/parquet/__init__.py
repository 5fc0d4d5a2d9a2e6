"""Parquet below the level of tables: footers, column chunks and their bytes."""

"""The Parquet format below the level of tables: footers, column chunks and pages."""

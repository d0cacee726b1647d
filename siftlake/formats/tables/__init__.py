"""CSV, xlsx and Parquet tables: label tables and class maps."""

"""CSV, TSV, Parquet and JSON."""

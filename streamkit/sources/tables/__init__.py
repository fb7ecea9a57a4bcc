"""Files with a sample in each row: CSV, TSV, JSON, Parquet and Arrow."""

"""Parquet files that are read where they lie: row groups become shards as they enter the cache."""

"""Rows in Arrow's columns. Only the modules here import pyarrow, and they are imported when first needed."""

"""Measures of making and changing a dataset."""

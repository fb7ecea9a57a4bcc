"""Measures of reading from a local disk: speed, batching and memory."""

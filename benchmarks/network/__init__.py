"""Measures of reading from a server: waits, connections and bytes downloaded."""

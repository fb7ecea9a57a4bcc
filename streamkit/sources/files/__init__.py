"""Listing and reading a source's files, in folders and in archives, and making values of them."""

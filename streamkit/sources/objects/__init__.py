"""Sources that are Python objects: sequences, iterables, tables in memory and Hugging Face datasets."""

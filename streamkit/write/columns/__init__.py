"""Adding columns to a finished dataset, from a table or from a function of each sample."""

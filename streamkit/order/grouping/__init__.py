"""`batch_by`: batches of samples that belong together, as a pure function of the order."""

"""Making stored shards the dataset, all at once, beside other writers and across kills."""

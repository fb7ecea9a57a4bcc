"""From samples to stored shards."""

"""A store for each kind of place but Drive."""

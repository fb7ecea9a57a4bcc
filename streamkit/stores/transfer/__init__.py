"""Moving a file's bytes: requests, parallel ranges and parts, and the connections that they share."""

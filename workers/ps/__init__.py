"""Parameter servers: the shards that keep tables, and the workers' side of them."""

"""A compiled Keras model, trained in shards."""

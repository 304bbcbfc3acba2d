"""Text problems: their tokens, batches, loss and decoding."""

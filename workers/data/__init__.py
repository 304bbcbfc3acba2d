"""Rows: their preparation, their order, and the batches made of them."""

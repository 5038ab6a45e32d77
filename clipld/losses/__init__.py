"""Losses on embeddings, exact across microbatches and ranks."""

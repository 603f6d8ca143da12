"""Embedding models: the rows of sentence-transformers, beside the loss that compares them."""

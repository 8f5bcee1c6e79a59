"""Losses over embeddings or scores, one file each."""

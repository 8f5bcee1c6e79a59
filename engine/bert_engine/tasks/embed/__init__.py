"""Texts to vectors, learned from pairs that belong together."""

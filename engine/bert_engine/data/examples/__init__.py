"""Labelled rows in memory: their cells, labels, tokens, order and packing."""

"""Runs a loaded Hugging Face model on our layers. Nothing here imports transformers: its classes are known by name."""

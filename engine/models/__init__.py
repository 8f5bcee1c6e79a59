"""BERT, and its ways to and from Hugging Face."""

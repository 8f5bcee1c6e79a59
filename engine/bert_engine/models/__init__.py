"""Encoders with their heads, and their ways to and from Hugging Face."""

"""Reads, trains and saves tokenizers."""

from engine.data.tokenizers.tokenizer import SpecialIds, Tokenizer, load_tokenizer

__all__ = ["SpecialIds", "Tokenizer", "load_tokenizer"]

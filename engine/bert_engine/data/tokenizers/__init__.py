"""Reads, trains and saves tokenizers."""

from bert_engine.data.tokenizers.reading import has_tokenizer
from bert_engine.data.tokenizers.tokenizer import SpecialIds, Tokenizer, load_tokenizer

__all__ = ["SpecialIds", "Tokenizer", "has_tokenizer", "load_tokenizer"]

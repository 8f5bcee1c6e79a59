"""Reads, trains and saves tokenizers."""

from bert_engine.data.tokenizers.reading import TOKENIZER_FILES, has_tokenizer
from bert_engine.data.tokenizers.tokenizer import SpecialIds, Tokenizer, load_tokenizer

__all__ = ["TOKENIZER_FILES", "SpecialIds", "Tokenizer", "has_tokenizer", "load_tokenizer"]

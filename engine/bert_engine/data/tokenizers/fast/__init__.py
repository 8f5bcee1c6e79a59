"""A faster way to the ids of the `tokenizers` library, for the settings and the texts where they are the same."""

from bert_engine.data.tokenizers.fast.encoder import FastEncoder

__all__ = ["FastEncoder"]

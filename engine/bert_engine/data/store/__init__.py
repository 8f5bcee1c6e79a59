"""Tokens on disk."""

from bert_engine.data.store.tokens import TokenStore

__all__ = ["TokenStore"]

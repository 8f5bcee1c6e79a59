"""Tokens on disk."""

from engine.data.store.tokens import TokenStore

__all__ = ["TokenStore"]

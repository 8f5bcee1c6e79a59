"""Queries with their documents: rows in the forms that people have them, and a corpus with its judgements."""

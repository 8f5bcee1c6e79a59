"""A query and a document, read together, to one score: a cross-encoder."""

"""A tag for each word, and from those the entities of a text."""

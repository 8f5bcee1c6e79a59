"""Scores of predictions, one file for each kind."""

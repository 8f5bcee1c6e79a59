"""Runs a trained model: from Python, over files, and to validate a run."""

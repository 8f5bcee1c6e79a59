"""The pretraining run."""

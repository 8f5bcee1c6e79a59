"""Masked-LM pretraining, with next-sentence prediction as an option."""

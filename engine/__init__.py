"""A fast training runtime for BERT-style encoders."""

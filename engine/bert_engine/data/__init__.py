"""Text files -> token store -> packed, masked batches."""

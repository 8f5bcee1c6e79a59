"""The fused transformer layer."""

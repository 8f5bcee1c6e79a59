"""The Engine: seeds, precision, recompute, optimizers, several devices and checkpoints, for any module."""

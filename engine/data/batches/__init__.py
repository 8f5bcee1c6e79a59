"""Rows, masks, pairs and packing."""

from engine.data.batches.batch import IGNORED, Batch, Shape
from engine.data.batches.steps import Batches, validation_batches

__all__ = ["IGNORED", "Batch", "Batches", "Shape", "validation_batches"]

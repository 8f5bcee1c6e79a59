"""Rows, masks, pairs and packing."""

from bert_engine.data.batches.batch import IGNORED, Batch, Shape
from bert_engine.data.batches.steps import Batches, validation_batches

__all__ = ["IGNORED", "Batch", "Batches", "Shape", "validation_batches"]

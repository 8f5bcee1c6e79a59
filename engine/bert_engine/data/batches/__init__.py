"""The packed batch, and the masked rows that pretraining cuts from a token store."""

from bert_engine.data.batches.packed import IGNORED, BatchShape, PackedBatch, Padded
from bert_engine.data.batches.steps import Batches, validation_batches

__all__ = ["IGNORED", "BatchShape", "Batches", "PackedBatch", "Padded", "validation_batches"]

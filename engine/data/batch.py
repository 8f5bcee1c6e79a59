from engine.data.batches import IGNORED, Batch, Shape  # noqa: F401

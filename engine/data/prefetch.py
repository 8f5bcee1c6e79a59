from engine.data.batches import prefetch  # noqa: F401

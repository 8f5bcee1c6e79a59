from engine.tasks.masked_lm.fill_mask import fill_mask

__all__ = ["fill_mask"]

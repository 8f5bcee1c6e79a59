from engine.tasks.masked_lm.config import Config as RunConfig
from engine.training.config import ModelConfig, TrainConfig

__all__ = ["ModelConfig", "RunConfig", "TrainConfig"]

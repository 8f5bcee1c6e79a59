"""The model that a config describes."""

from bert_engine.models.adapter import attach
from bert_engine.models.config import EncoderConfig
from bert_engine.models.encoder import Encoder
from bert_engine.models.heads import HEADS


def build_model(config: EncoderConfig, initialize: bool = True) -> Encoder:
    """Its weights come from torch's generator. Without `initialize`, only those of the head and the adapters do."""
    model = HEADS[config.head](config, initialize)
    if config.lora:
        attach(model, config.lora)
    return model

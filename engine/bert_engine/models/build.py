"""The model that a config describes."""

from bert_engine.models.adapter import attach
from bert_engine.models.config import EncoderConfig
from bert_engine.models.encoder import Encoder
from bert_engine.models.heads import HEADS


def build_model(config: EncoderConfig, draw: bool = True) -> Encoder:
    """Its weights come from torch's generator. Without `draw`, only those of the head and the adapters do."""
    model = HEADS[config.head](config, draw)
    if config.lora:
        attach(model, config.lora)
    return model

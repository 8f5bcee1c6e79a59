"""The model that a config describes."""

from engine.models.adapter import attach
from engine.models.bert import Bert
from engine.models.config import EncoderConfig
from engine.models.encoder import Encoder
from engine.models.heads import SequenceClassifier, TokenClassifier

_MODELS = {"masked_lm": Bert, "classify": SequenceClassifier, "tag": TokenClassifier, "none": Encoder}


def build_model(config: EncoderConfig, draw: bool = True) -> Encoder:
    """Its weights come from torch's generator. Without `draw`, only those of the head and the adapters do."""
    model = _MODELS[config.head](config, draw)
    if config.lora:
        attach(model, config.lora)
    return model

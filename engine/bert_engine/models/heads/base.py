"""An encoder under a head, as its family has it."""

from dataclasses import replace

from torch import Tensor

from bert_engine.models.config import EncoderConfig
from bert_engine.models.encoder import Encoder
from bert_engine.models.modules import Dense, Norm


class Bare(Encoder):
    """An encoder without a head. Its class attributes say what other libraries call a model of its kind."""

    kind = "none"  # as `EncoderConfig.head`, and as the method of a `Family` that describes the head
    title = "encoder"
    class_ending = "Model"  # of transformers' class
    auto_class = "AutoModel"
    peft_task: str | None = "FEATURE_EXTRACTION"
    has_labels = False


class Headed(Bare):
    """Holds what lies between the states and a head's last matrix."""

    def __init__(self, config: EncoderConfig, initialize: bool = True) -> None:
        super().__init__(replace(config, head=self.kind), initialize)
        self.spec = spec = self.family.head(self.config)
        width = self._inner_width(config)
        self.head = Dense.initialized(config, width, "residual", spec.dense_bias) if spec.dense else None
        self.head_norm = Norm(config.layer, width) if spec.norm else None

    def _inner_width(self, config: EncoderConfig) -> int:
        return config.layer.hidden_size

    def _transform(self, x: Tensor) -> Tensor:
        x = self._dropout(x, self.spec.dropout_before)
        x = self.head(x, self.spec.activation) if self.head else x
        return self._dropout(self.head_norm(x) if self.head_norm else x, self.spec.dropout)

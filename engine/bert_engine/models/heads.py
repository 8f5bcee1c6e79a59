"""An encoder under a head, as its family has it: the classifiers of sequences and of tokens."""

from dataclasses import replace

from torch import Tensor

from bert_engine.models.config import EncoderConfig, HeadKind
from bert_engine.models.encoder import Encoder, Tokens
from bert_engine.models.modules import Dense, Norm
from bert_engine.models.pooling import first_places, mean_tokens


class Headed(Encoder):
    """What lies between the states and a head's last matrix."""

    kind: HeadKind

    def __init__(self, config: EncoderConfig, draw: bool = True) -> None:
        super().__init__(replace(config, head=self.kind), draw)
        self.spec = spec = self.family.head(self.config)
        width = config.embedding_width if self.kind == "masked_lm" else config.layer.hidden_size
        self.head = Dense.drawn(config, width, "residual", spec.dense_bias) if spec.dense else None
        self.head_norm = Norm(config.layer, width) if spec.norm else None

    def _transform(self, x: Tensor) -> Tensor:
        x = self._dropout(x, self.spec.dropout_before)
        x = self.head(x, self.spec.activation) if self.head else x
        return self._dropout(self.head_norm(x) if self.head_norm else x, self.spec.dropout)


class TokenClassifier(Headed):
    """Gives fp32 logits of [tokens or rows, labels]."""

    kind: HeadKind = "tag"

    def __init__(self, config: EncoderConfig, draw: bool = True) -> None:
        if not config.labels:
            raise ValueError("a classifier needs a config with labels")
        super().__init__(config, draw)
        self.classifier = Dense.drawn(config, len(config.labels), "classifier")

    def run(self, tokens: Tokens, rows: Tensor | None = None) -> Tensor:
        return self._logits(self.states(tokens, rows))

    def _logits(self, x: Tensor) -> Tensor:
        return self.classifier(self._transform(x)).float()


class SequenceClassifier(TokenClassifier):
    """Gives fp32 logits of [sequences, labels]. Those of an empty sequence are finite, and mean nothing."""

    kind: HeadKind = "classify"

    def run(self, tokens: Tokens, rows: Tensor | None = None) -> Tensor:
        if rows is not None:
            raise ValueError("rows picks tokens, but a sequence classifier gives one result for each sequence")
        if self.spec.pooling == "first":
            return super().run(tokens, first_places(tokens.cu_seqlens, len(tokens.ids)))
        if self.spec.pooling == "late":
            return mean_tokens(super().run(tokens), tokens.cu_seqlens)
        states = self.states(tokens)
        return self._logits(mean_tokens(states, tokens.cu_seqlens).to(states.dtype))

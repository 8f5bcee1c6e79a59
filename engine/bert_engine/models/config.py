"""EncoderConfig: an encoder of any family, with its head."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from bert_engine.layer.config import TransformerConfig

HeadKind = str  # a key of models.heads.HEADS


class LocalAttention(NamedTuple):
    """How the layers that have a window differ from the others."""

    layers: tuple[int, ...]
    window: int
    rotary_theta: float


class Lora(NamedTuple):
    rank: int = 16
    alpha: float = 32
    dropout: float = 0.0

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


@dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    """The defaults are BERT's. The family says where the two dropout rates of `layer` apply."""

    layer: TransformerConfig
    family: str = "bert"  # transformers' model_type
    num_hidden_layers: int = 12
    local: LocalAttention | None = None
    relative_buckets: int = 0  # of a learned bias on the attention scores, which all layers share
    relative_norm: bool = False  # on the table of disentangled attention, which all layers share too
    stored_frequencies: bool = False  # the rotation's come with the weights, and not from theta

    vocab_size: int = 30522
    pad_token_id: int | None = 0
    type_vocab_size: int = 2
    max_position_embeddings: int = 512
    absolute_positions: bool = True  # False where relative ones serve alone
    first_position: int = 0  # the row of the position table that a sequence starts with
    position_init: Literal["sinusoidal", "normal"] = "sinusoidal"
    embedding_size: int | None = None  # where it is not the hidden size
    embedding_norm: bool = False  # in a pre-LN model, which has another at its end
    embedding_dropout: float | None = None  # where it is not the layer's hidden_dropout_ratio

    head: HeadKind = "masked_lm"
    tied: bool = True  # the word embeddings are the decoder too
    next_sentence: bool = False
    labels: tuple[str, ...] = ()
    problem_type: str | None = None
    lora: Lora | None = None
    extras: Mapping[str, Any] = field(default_factory=dict)  # keys of config.json that only its family reads

    def __post_init__(self) -> None:
        if self.family == "bert" and self.layer.pre_layer_norm:
            object.__setattr__(self, "family", "megatron-bert")

    @property
    def max_length(self) -> int:
        return self.max_position_embeddings - self.first_position

    @property
    def has_position_table(self) -> bool:
        return self.absolute_positions and self.layer.rotary_theta is None

    @property
    def embedding_width(self) -> int:
        return self.embedding_size or self.layer.hidden_size

    def with_head(self, head: HeadKind, labels: Sequence[str] = (), problem_type: str | None = None) -> "EncoderConfig":
        pairs = self.next_sentence and head == "masked_lm"
        return replace(self, head=head, labels=tuple(labels), problem_type=problem_type, next_sentence=pairs)

    def with_dropout(self, attention: float | None = None, hidden: float | None = None) -> "EncoderConfig":
        """None keeps a rate."""
        config = self
        if attention is not None:
            config = replace(config, layer=replace(config.layer, attn_dropout_ratio=attention))
        if hidden is not None:
            config = replace(config, layer=replace(config.layer, hidden_dropout_ratio=hidden), embedding_dropout=None)
        return config

    def with_length(self, length: int) -> "EncoderConfig":
        """One that takes sequences of at least `length` tokens."""
        return replace(self, max_position_embeddings=max(length, self.max_length) + self.first_position)

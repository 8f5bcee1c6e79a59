"""Family: how one kind of encoder behaves, and how its config.json says so. The defaults are BERT's."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from torch import Tensor

from bert_engine.models.config import EncoderConfig
from bert_engine.models.families.hooks import SwapHooks
from bert_engine.models.families.layout import Layout
from bert_engine.models.families.names import Names, Weights
from bert_engine.models.families.values import Values
from bert_engine.native import extension
from bert_engine.support.errors import UserError

Role = Literal["input", "residual", "classifier"]  # `residual` matrices write to the residual stream


class Dropouts(NamedTuple):
    attention: float
    attention_output: float
    activation: float
    output: float


class Head(NamedTuple):
    """Pooling, dropout, dense, activation, norm, dropout, output. The strings are the names of their modules."""

    output: str
    dense: str | None = None
    activation: str = "gelu"  # one of the layer's, or tanh
    norm: str | None = None
    dense_bias: bool = True
    dropout_before: float = 0.0
    dropout: float = 0.0
    pooling: str = "first"  # or last; or mean; or late, the mean of the tokens' logits
    output_bias: bool = True  # of a classifier
    word_bias: str | None = None  # the decoder's bias, which is a parameter's name


class Family:
    model_type: str
    title: str
    names: Names
    layout: Layout
    swap = SwapHooks()

    has_text = True
    causal = False  # Each token sees only those before it.
    absent: tuple[str, ...] = ()  # biases that the layer's config asks for, and this family lacks

    # For fields of TransformerConfig and EncoderConfig: their key, and what they assume where it is missing.
    keys: Mapping[str, tuple[str, Any]] = {
        "hidden_size": ("hidden_size", 768),
        "heads": ("num_attention_heads", 12),
        "intermediate_size": ("intermediate_size", 3072),
        "activation": ("hidden_act", "gelu"),
        "attn_dropout_ratio": ("attention_probs_dropout_prob", 0.1),
        "hidden_dropout_ratio": ("hidden_dropout_prob", 0.1),
        "layer_norm_eps": ("layer_norm_eps", 1e-12),
        "initializer_range": ("initializer_range", 0.02),
        "num_hidden_layers": ("num_hidden_layers", 12),
        "vocab_size": ("vocab_size", 30522),
        "max_position_embeddings": ("max_position_embeddings", 512),
        "type_vocab_size": ("type_vocab_size", 2),
        "pad_token_id": ("pad_token_id", 0),
        "tied": ("tie_word_embeddings", True),
    }
    # Any other value makes another model.
    fixed: Mapping[str, Any] = {
        "position_embedding_type": "absolute",
        "is_decoder": False,
        "add_cross_attention": False,
    }
    # The keys to keep in `EncoderConfig.extras`, with their defaults.
    extras: Mapping[str, Any] = {"classifier_dropout": None}

    def read(self, values: Values, fields: Values) -> dict[str, Any]:
        """The fields that `keys` does not give, from a config.json and the `fields` that it does give."""
        return {}

    def write(self, config: EncoderConfig) -> dict[str, Any]:
        """The inverse of `read`."""
        return {}

    def extra(self, config: EncoderConfig, key: str) -> Any:
        return config.extras.get(key, self.extras[key])

    def renamed(self, weights: Weights, config: EncoderConfig) -> Weights:
        """A checkpoint's weights as transformers' modules hold them."""
        return self.names.from_published(weights)

    def initialize(self, weight: Tensor, role: Role, config: EncoderConfig) -> None:
        weight.normal_(std=config.layer.initializer_range)

    def layer_config(self, config: EncoderConfig, index: int) -> dict[str, Any]:
        """The fields in which a layer differs from `config.layer`."""
        return {}

    def dropouts(self, config: EncoderConfig) -> Dropouts:
        hidden, layout = config.layer.hidden_dropout_ratio, self.layout
        sites = (layout.attention_output_dropout, layout.activation_dropout, layout.output_dropout)
        return Dropouts(config.layer.attn_dropout_ratio, *(hidden if site else 0.0 for site in sites))

    def embedding_dropout(self, config: EncoderConfig) -> float:
        return config.layer.hidden_dropout_ratio if config.embedding_dropout is None else config.embedding_dropout

    def word_scales(self, config: EncoderConfig, ids: Tensor, cu_seqlens: Tensor) -> Tensor | None:
        """A factor for each token's word embedding."""
        return None

    def masked_lm(self, config: EncoderConfig) -> Head:
        activation = "gelu" if extension().is_gated(config.layer.activation) else config.layer.activation
        inner = "cls.predictions.transform"
        return Head(
            "cls.predictions.decoder",
            f"{inner}.dense",
            activation,
            f"{inner}.LayerNorm",
            word_bias="cls.predictions.bias",
        )

    def classify(self, config: EncoderConfig) -> Head:
        return Head("classifier", f"{self.names.prefix}.pooler.dense", "tanh", dropout=self.classifier_dropout(config))

    def tag(self, config: EncoderConfig) -> Head:
        return Head("classifier", dropout=self.classifier_dropout(config))

    def answer(self, config: EncoderConfig) -> Head:
        if self.causal:
            raise UserError(f"{self.title} is a decoder, and cannot tell where an answer starts before it has read it")
        return Head("qa_outputs")

    def logit_score(self, config: EncoderConfig) -> Head:
        raise UserError(f"{self.title} is no decoder, so it cannot score by the logit of a next token")

    def word_head(self, config: EncoderConfig) -> Head:
        """Returns the head that gives a logit for each word."""
        return self.logit_score(config) if self.causal else self.masked_lm(config)

    def classifier_dropout(self, config: EncoderConfig) -> float:
        own = config.extras.get("classifier_dropout")
        return config.layer.hidden_dropout_ratio if own is None else own

    def head(self, config: EncoderConfig) -> Head:
        """That of `config`, which must have one."""
        return getattr(self, config.head)(config)


def keys_with(*, without: tuple[str, ...] = (), **changes: Any) -> dict[str, tuple[str, Any]]:
    """BERT's `keys`, with other defaults, or with other pairs of a key and its default."""
    keys = {field: pair for field, pair in Family.keys.items() if field not in without}
    return keys | {field: new if isinstance(new, tuple) else (keys[field][0], new) for field, new in changes.items()}

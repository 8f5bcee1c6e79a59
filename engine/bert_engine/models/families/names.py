"""What transformers and its checkpoints call the parts of a family's model. The defaults are BERT's."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

Weights = dict[str, Tensor]

BERT_MODULES = {
    "words": "embeddings.word_embeddings.weight",
    "positions": "embeddings.position_embeddings.weight",
    "token_types": "embeddings.token_type_embeddings.weight",
    "norm": "embeddings.LayerNorm",
}


@dataclass(frozen=True)
class Names:
    classes: str  # how transformers' class names start
    prefix: str  # the attribute that holds the encoder under a head

    # From the bare encoder: the list of layers, and each other parameter or module of our `Encoder`.
    layers: str = "encoder.layer"
    modules: Mapping[str, str] = field(default_factory=BERT_MODULES.copy)
    beside: tuple[str, ...] = ("pooler",)  # modules of the bare encoder that its hidden states do not pass through

    next_sentence_head: str | None = None
    decoder_has_bias: bool = True  # False where the head adds it

    # Published files may have their authors' names: patterns to replace, and matrices that hold several of ours.
    published: Mapping[str, str] = field(default_factory=dict)
    published_joins: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    def from_published(self, weights: Weights) -> Weights:
        found: Weights = {}
        for name, tensor in weights.items():
            for pattern, replacement in self.published.items():
                name = re.sub(pattern, replacement, name)
            if joined := next((joined for joined in self.published_joins if f".{joined}." in name), None):
                pieces = [name.replace(joined, piece) for piece in self.published_joins[joined]]
                found |= dict(zip(pieces, tensor.tensor_split(len(pieces)), strict=True))
            else:
                found[name] = tensor
        return found

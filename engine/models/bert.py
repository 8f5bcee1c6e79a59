"""BERT with its pretraining heads, on packed tokens."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from engine.layer.config import TransformerConfig
from engine.layer.module import TransformerLayer
from engine.layer.packing import trust
from engine.native import extension
from engine.ops.cross_entropy import Score, linear_cross_entropy
from engine.ops.dense import linear
from engine.ops.dropout import dropout
from engine.ops.embedding import embedding_sum
from engine.ops.norm import layer_norm

VOCABULARY_MULTIPLE = 64  # the decoder's GEMMs are several times slower at an odd size
SINUSOID_AMPLITUDE = 0.04


@dataclass(frozen=True, kw_only=True)
class BertConfig:
    layer: TransformerConfig
    num_hidden_layers: int = 12
    vocab_size: int = 30522
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    pad_token_id: int = 0
    position_init: Literal["sinusoidal", "normal"] = "sinusoidal"
    next_sentence: bool = False
    roberta: bool = False

    @property
    def first_position(self) -> int:
        """RoBERTa counts from just after its padding id."""
        return self.pad_token_id + 1 if self.roberta else 0

    @property
    def max_length(self) -> int:
        return self.max_position_embeddings - self.first_position

    @property
    def head_activation(self) -> str:
        return "gelu" if self.roberta or extension().is_gated(self.layer.activation) else self.layer.activation


class BertOutput(NamedTuple):
    loss: Tensor  # the sum of the heads' losses
    masked_lm: Score
    next_sentence: Score | None


def _normal(config: BertConfig, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).normal_(std=config.layer.initializer_range))


def _sinusoids(positions: int, columns: int) -> Tensor:
    """Neighbouring positions start alike, which shortens the plateau before attention finds them."""
    column = torch.arange(columns)
    angles = torch.arange(positions)[:, None] * 10_000 ** (-(column - column % 2) / columns)
    return SINUSOID_AMPLITUDE * torch.sin(angles + column % 2 * (math.pi / 2))


class _Norm(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(config.layer.hidden_size))
        self.bias = nn.Parameter(torch.zeros(config.layer.hidden_size))
        self.eps = config.layer.layer_norm_eps

    def forward(self, x: Tensor) -> Tensor:
        return layer_norm(x, self.weight, self.bias, self.eps)


class _Dense(nn.Module):
    def __init__(self, config: BertConfig, outputs: int) -> None:
        super().__init__()
        self.weight = _normal(config, outputs, config.layer.hidden_size)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def half_precision_parameters(self) -> list[nn.Parameter]:
        return [self.weight, self.bias]


class Bert(nn.Module):
    """`words` is the decoder too. Its rows past `vocab_size` are padding, which is zero and stays so.

    `norm` follows the embeddings of a post-LN model, and the last layer of a pre-LN one.
    """

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.config = config
        hidden = config.layer.hidden_size
        padded = math.ceil(config.vocab_size / VOCABULARY_MULTIPLE) * VOCABULARY_MULTIPLE
        self.words = _normal(config, padded, hidden)
        self.positions = _normal(config, config.max_position_embeddings, hidden)
        self.token_types = _normal(config, config.type_vocab_size, hidden)
        self.norm = _Norm(config)
        self.layers = nn.ModuleList(TransformerLayer(config.layer) for _ in range(config.num_hidden_layers))
        self.head = _Dense(config, hidden)
        self.head_norm = _Norm(config)
        self.word_bias = nn.Parameter(torch.zeros(padded))
        if config.next_sentence:
            self.pooler, self.next_sentence = _Dense(config, hidden), _Dense(config, 2)
        with torch.no_grad():
            self.words[config.vocab_size :] = 0
            if config.position_init == "sinusoidal":
                self.positions.copy_(_sinusoids(*self.positions.shape))

    def half_precision_parameters(self) -> list[nn.Parameter]:
        return [self.words, self.word_bias]

    def forward(
        self,
        input_ids: Tensor,
        masked_positions: Tensor,
        labels: Tensor,
        *,
        position_ids: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        max_seqlen: int | None = None,
        piece_starts: Tensor | None = None,
        next_sentence_labels: Tensor | None = None,
    ) -> BertOutput:
        """`input_ids` is [batch, seq], or [tokens] with `position_ids`, `cu_seqlens` and `max_seqlen`.

        `masked_positions` and `piece_starts` count through all tokens. Each has its labels, where -100 is none.
        """
        x = self._encode(input_ids, position_ids, token_type_ids, cu_seqlens, max_seqlen)
        if next_sentence_labels is None:
            words = self._score_words(self._states_at(x, masked_positions), labels)
            return BertOutput(words.loss, words, None)
        if piece_starts is None or not self.config.next_sentence:
            raise ValueError("next_sentence_labels need piece_starts, and a model made with next_sentence=True")
        states = self._states_at(x, torch.cat([masked_positions, piece_starts]))
        masked, first = states.split([len(masked_positions), len(piece_starts)])
        words, pairs = self._score_words(masked, labels), self._score_pairs(first, next_sentence_labels)
        return BertOutput(words.loss + pairs.loss, words, pairs)

    def logits(self, input_ids: Tensor, masked_positions: Tensor, token_type_ids: Tensor | None = None) -> Tensor:
        """[masked positions, vocab_size], for `input_ids` of [batch, seq]."""
        x = self._states_at(self._encode(input_ids, None, token_type_ids, None, None), masked_positions)
        return linear(self._transform(x), self.words, self.word_bias)[:, : self.config.vocab_size]

    def _encode(
        self, ids: Tensor, positions: Tensor | None, types: Tensor | None, starts: Tensor | None, longest: int | None
    ) -> Tensor:
        if starts is None:
            rows, longest = ids.shape
            starts = trust(torch.arange(0, rows * longest + 1, longest, dtype=torch.int32, device=ids.device))
            if positions is None:
                positions = torch.arange(longest, device=ids.device).expand(rows, longest)
        if positions is None or longest is None:
            raise ValueError("cu_seqlens needs position_ids and max_seqlen beside it")
        if longest > self.config.max_length:
            raise ValueError(f"this model takes sequences of up to {self.config.max_length} tokens; got {longest}")
        if self.config.first_position:
            positions = positions + self.config.first_position
        types = torch.zeros_like(ids) if types is None else types

        x = embedding_sum([self.words, self.positions, self.token_types], [ids, positions, types])
        if not self.config.layer.pre_layer_norm:
            x = self.norm(x)
        if self.training:
            x = dropout(x, self.config.layer.hidden_dropout_ratio)
        for layer in self.layers:
            x = layer(x, cu_seqlens=starts, max_seqlen=longest)
        return x

    def _states_at(self, x: Tensor, places: Tensor) -> Tensor:
        # Indexing's own backward takes a dozen kernels to be deterministic.
        picked = embedding_sum([x], [places])
        return self.norm(picked) if self.config.layer.pre_layer_norm else picked

    def _transform(self, x: Tensor) -> Tensor:
        return self.head_norm(linear(x, self.head.weight, self.head.bias, self.config.head_activation))

    def _score_words(self, x: Tensor, labels: Tensor) -> Score:
        return linear_cross_entropy(self._transform(x), self.words, self.word_bias, labels, self.config.vocab_size)

    def _score_pairs(self, x: Tensor, labels: Tensor) -> Score:
        pooled = linear(x, self.pooler.weight, self.pooler.bias).tanh()
        return linear_cross_entropy(pooled, self.next_sentence.weight, self.next_sentence.bias, labels, 2)

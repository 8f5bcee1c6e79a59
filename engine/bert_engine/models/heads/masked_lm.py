"""An encoder of any family with its pretraining heads."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from bert_engine.models.config import EncoderConfig
from bert_engine.models.encoder import Tokens
from bert_engine.models.families import family_of
from bert_engine.models.heads.base import Headed
from bert_engine.models.modules import Dense
from bert_engine.ops.cross_entropy import Score, linear_cross_entropy
from bert_engine.ops.dense import linear
from bert_engine.support.errors import UserError


class BertOutput(NamedTuple):
    loss: Tensor  # the sum of the heads' losses
    masked_lm: Score
    next_sentence: Score | None


class Bert(Headed):
    """`words` is the decoder too, unless the config unties them."""

    kind = "masked_lm"
    title = "masked-LM head"
    class_ending = "ForMaskedLM"
    auto_class = "AutoModelForMaskedLM"
    peft_task = None

    def __init__(self, config: EncoderConfig, initialize: bool = True) -> None:
        if (family := family_of(config)).causal:
            raise UserError(
                f"{family.title} is a decoder, and has no head for masked words; fine-tune it on another task"
            )
        super().__init__(config, initialize)
        self.word_bias = nn.Parameter(torch.zeros(len(self.words))) if self.spec.word_bias else None
        self.decoder = None if config.tied else nn.Parameter(torch.zeros_like(self.words))
        if self.decoder is not None:
            self.family.initialize(self.decoder.detach()[: config.vocab_size], "input", config)
        if config.next_sentence:
            self.pooler = Dense.initialized(config, config.layer.hidden_size, "input")
            self.next_sentence = Dense.initialized(config, 2, "classifier")

    def _inner_width(self, config: EncoderConfig) -> int:
        return config.embedding_width

    @property
    def _decoder(self) -> nn.Parameter:
        return self.words if self.decoder is None else self.decoder

    def half_precision_parameters(self) -> list[nn.Parameter]:
        return [self._decoder] if self.word_bias is None else [self._decoder, self.word_bias]

    def embedding_parameters(self) -> list[nn.Parameter]:
        return super().embedding_parameters() + ([] if self.decoder is None else [self.decoder])

    def forward(  # type: ignore[override]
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
        """`masked_positions` and `piece_starts` count through all tokens. Each has its labels, where -100 is none."""
        tokens = Tokens.of(input_ids, position_ids, token_type_ids, cu_seqlens, max_seqlen)
        if next_sentence_labels is None:
            words = self._score_words(self.states(tokens, masked_positions), labels)
            return BertOutput(words.loss, words, None)
        if piece_starts is None or not self.config.next_sentence:
            raise ValueError("next_sentence_labels need piece_starts, and a model made with next_sentence=True")
        states = self.states(tokens, torch.cat([masked_positions, piece_starts]))
        masked, first = states.split([len(masked_positions), len(piece_starts)])
        words, pairs = self._score_words(masked, labels), self._score_pairs(first, next_sentence_labels)
        return BertOutput(words.loss + pairs.loss, words, pairs)

    def run(self, tokens: Tokens, rows: Tensor | None = None) -> Tensor:
        x = self._transform(self.states(tokens, rows))
        return linear(x, self._decoder, self.word_bias)[:, : self.config.vocab_size]

    def logits(self, input_ids: Tensor, masked_positions: Tensor, token_type_ids: Tensor | None = None) -> Tensor:
        """[masked positions, vocab_size], for `input_ids` of [batch, seq]."""
        return self.run(Tokens.of(input_ids, None, token_type_ids, None, None), masked_positions)

    def _score_words(self, x: Tensor, labels: Tensor) -> Score:
        return linear_cross_entropy(self._transform(x), self._decoder, self.word_bias, labels, self.config.vocab_size)

    def _score_pairs(self, x: Tensor, labels: Tensor) -> Score:
        pooled = self.pooler(x, "tanh")
        return linear_cross_entropy(pooled, self.next_sentence.weight, self.next_sentence.bias, labels, 2)

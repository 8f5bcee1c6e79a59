"""A decoder that scores a text by the logit of the token that might follow it, as Qwen3-Reranker does."""

import torch
from torch import Tensor, nn

from bert_engine.models.config import EncoderConfig
from bert_engine.models.encoder import Tokens
from bert_engine.models.heads.base import Headed
from bert_engine.models.pooling import last_places, rows_of
from bert_engine.support.errors import UserError


class LogitScorer(Headed):
    """Gives fp32 scores of [sequences, 1]. It reads the decoder's rows of one or two tokens, and no others."""

    kind = "logit_score"
    title = "head for the next token"
    class_ending = "ForCausalLM"
    auto_class = "AutoModelForCausalLM"
    peft_task = "CAUSAL_LM"

    answers: Tensor

    def __init__(self, config: EncoderConfig, initialize: bool = True) -> None:
        super().__init__(config, initialize)
        self.decoder = None if config.tied else nn.Parameter(torch.zeros_like(self.words))
        if self.decoder is not None and initialize:
            self.family.initialize(self.decoder.detach()[: config.vocab_size], "input", config)
        self.register_buffer("answers", None, persistent=False)

    def score_by(self, true_token: int, false_token: int | None = None) -> None:
        """The score is then the logit of `true_token`, less that of `false_token`."""
        ids = [true_token] if false_token is None else [true_token, false_token]
        if not all(0 <= one < self.config.vocab_size for one in ids):
            raise UserError(f"the ids of the tokens that score must be below {self.config.vocab_size}; got {ids}")
        self.answers = torch.tensor(ids, device=self.words.device)

    def embedding_parameters(self) -> list[nn.Parameter]:
        return super().embedding_parameters() + ([] if self.decoder is None else [self.decoder])

    def run(self, tokens: Tokens, rows: Tensor | None = None) -> Tensor:
        if rows is not None or self.answers is None:
            raise ValueError("this model gives one score for each sequence, once `score_by` has named its tokens")
        states = self.states(tokens, last_places(tokens.cu_seqlens, tokens.ids, None))
        true, *false = rows_of(self.words if self.decoder is None else self.decoder, self.answers).float()
        return (states.float() * (true - false[0] if false else true)).sum(1, keepdim=True)

"""The classifiers of sequences and of tokens."""

from torch import Tensor

from bert_engine.models.config import EncoderConfig
from bert_engine.models.encoder import Tokens
from bert_engine.models.heads.base import Headed
from bert_engine.models.modules import Dense
from bert_engine.models.pooling import first_places, last_places, mean_tokens


class TokenClassifier(Headed):
    """Gives fp32 logits of [tokens or rows, labels]."""

    kind = "tag"
    title = "classifier of tokens"
    class_ending = "ForTokenClassification"
    auto_class = "AutoModelForTokenClassification"
    peft_task = "TOKEN_CLS"
    has_labels = True

    def __init__(self, config: EncoderConfig, initialize: bool = True) -> None:
        if not config.labels:
            raise ValueError("a classifier needs a config with labels")
        super().__init__(config, initialize)
        self.classifier = Dense.initialized(config, len(config.labels), "classifier", self.spec.output_bias)

    def run(self, tokens: Tokens, rows: Tensor | None = None) -> Tensor:
        return self._logits(self.states(tokens, rows))

    def _logits(self, x: Tensor) -> Tensor:
        return self.classifier(self._transform(x)).float()


class SpanScorer(TokenClassifier):
    """Gives fp32 logits of [tokens, 2]: that an answer starts at a token, and that it ends there."""

    kind = "answer"
    title = "head that finds answers"
    class_ending = "ForQuestionAnswering"
    auto_class = "AutoModelForQuestionAnswering"
    peft_task = "QUESTION_ANS"


class SequenceClassifier(TokenClassifier):
    """Gives fp32 logits of [sequences, labels]. Those of an empty sequence are finite, and mean nothing."""

    kind = "classify"
    title = "classifier of sequences"
    class_ending = "ForSequenceClassification"
    auto_class = "AutoModelForSequenceClassification"
    peft_task = "SEQ_CLS"

    def run(self, tokens: Tokens, rows: Tensor | None = None) -> Tensor:
        if rows is not None:
            raise ValueError("rows picks tokens, but a sequence classifier gives one result for each sequence")
        if self.spec.pooling == "first":
            return super().run(tokens, first_places(tokens.cu_seqlens, len(tokens.ids)))
        if self.spec.pooling == "last":
            return super().run(tokens, last_places(tokens.cu_seqlens, tokens.ids, self.config.pad_token_id))
        if self.spec.pooling == "late":
            return mean_tokens(super().run(tokens), tokens.cu_seqlens)
        states = self.states(tokens)
        return self._logits(mean_tokens(states, tokens.cu_seqlens).to(states.dtype))

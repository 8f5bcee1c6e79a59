"""The kinds of model, by the name that `EncoderConfig.head` has for each."""

from bert_engine.models.heads.base import Bare
from bert_engine.models.heads.classifiers import SequenceClassifier, SpanScorer, TokenClassifier
from bert_engine.models.heads.logit_score import LogitScorer
from bert_engine.models.heads.masked_lm import Bert

HEADS: dict[str, type[Bare]] = {
    model.kind: model for model in (Bert, SequenceClassifier, TokenClassifier, SpanScorer, LogitScorer, Bare)
}

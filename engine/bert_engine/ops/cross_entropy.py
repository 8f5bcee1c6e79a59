"""A linear layer fused with the softmax cross-entropy of its logits, which are never copied to fp32."""

from typing import NamedTuple

from torch import Tensor

from bert_engine.native import extension
from bert_engine.ops import amp
from bert_engine.ops.lists import without_gaps


class Score(NamedTuple):
    """Three fp32 numbers on the device."""

    loss: Tensor  # the mean over the labels that count; 0 where none does
    labelled: Tensor  # how many labels count
    correct: Tensor  # how many of those have the largest logit


def linear_cross_entropy(x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, classes: int) -> Score:
    """The cross-entropy of `linear(x, weight, bias)[:, :classes]`. A negative label ignores its row."""
    x, parameters = x.to(amp.compute_dtype(x)), without_gaps([weight, bias])
    copies, destinations = amp.compute_weights(parameters, x.dtype), amp.destinations_of(parameters)
    return Score(*extension().cross_entropy(x, weight, bias, copies, labels, classes, destinations))

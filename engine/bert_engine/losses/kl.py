"""Distillation by the Kullback-Leibler divergence from the teacher's softmax over each list."""

from torch import Tensor

from bert_engine.losses.lists import Targets, log_chances, masked_mean, teacher_chances


def kl(scores: Tensor, targets: Targets) -> Tensor:
    chances = teacher_chances(targets)
    divergences = (chances.xlogy(chances) - chances * log_chances(scores, targets.real)).sum(1)
    return masked_mean(divergences, targets.real.any(1))

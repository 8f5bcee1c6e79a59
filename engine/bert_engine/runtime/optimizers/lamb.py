"""LAMB, as in You et al., "Large Batch Optimization for Deep Learning"."""

from typing import Any

from bert_engine.runtime.optimizers.rule import Rule


class Lamb(Rule):
    def apply(self, kernels: Any) -> None:
        kernels.apply_LambMoments()
        kernels.apply_LambWeights()

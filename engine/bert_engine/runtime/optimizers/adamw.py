"""AdamW, as torch's."""

from typing import Any

from bert_engine.runtime.optimizers.rule import Rule


class AdamW(Rule):
    def apply(self, kernels: Any) -> None:
        kernels.apply_AdamW()

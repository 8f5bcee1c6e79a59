"""A model as transformers computes it on padded batches, with what its task adds, for an exporter to trace."""

from typing import Any

import torch
from torch import Tensor, nn

from bert_engine.inference.foreign import Foreign
from bert_engine.inference.model import Model
from bert_engine.tasks.search.head import SentenceHead


class Graph(nn.Module):
    def __init__(self, loaded: Model) -> None:
        super().__init__()
        task: Any = loaded.task
        self._task, self._name = task, loaded.config.task.name
        self.model = Foreign(loaded.found.folder, task.head, takes_types=False).model
        self.model.set_attn_implementation("eager")
        self.answer: Tensor | None = None  # A decoder's score is its last state times this.
        if task.head == "logit_score":
            (true, false), rows = task.answer_tokens(), self.model.get_output_embeddings().weight.detach()
            self.model, self.answer = self.model.base_model, rows[true] - (0 if false is None else rows[false])
        if getattr(self.model.config, "use_cache", False):
            self.model.config.use_cache = False
        self.sentence = SentenceHead(task.recipe) if task.head == "none" else None
        self.inputs = ["input_ids", "attention_mask"]
        self.inputs += ["token_type_ids"] * ("token_type_ids" in task.tokenizer.model_input_names)
        self.inputs += ["prompt_length"] * bool(self.sentence and not task.recipe.pools_prompt)
        self.outputs = {
            "embed": ["sentence_embedding"],
            "rerank": ["logits", "scores"],
            "answer": ["start_logits", "end_logits"],
        }.get(self._name, ["logits"])

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(self.inputs, tensors, strict=True))
        skipped = given.pop("prompt_length", None)
        result = self.model(**given)
        if self._name == "answer":
            return result.start_logits, result.end_logits
        output = result[0]
        if self.sentence:
            pooled = [_pool(mode, output, given["attention_mask"], skipped) for mode in self._task.recipe.pooling]
            output = self.sentence.later(torch.cat(pooled, 1))
        if self.answer is not None:
            output = _pool("lasttoken", output, given["attention_mask"], None) @ self.answer[:, None]
        if self._name == "embed":
            return (self._task.arrays(output),)
        return (output, self._task.activate(output)) if self._name == "rerank" else (output,)

    def sample(self, rows: int, length: int) -> tuple[Tensor, ...]:
        """Returns inputs whose rows are padded to different lengths."""
        tokenizer, places = self._task.tokenizer, torch.arange(length)
        mask = (places < (length - 2 * torch.arange(rows)[:, None]).clamp(min=3)).long()
        ordinary = torch.as_tensor(~tokenizer.is_special).nonzero()[:, 0]
        ids = ordinary[(37 * places + 11 * torch.arange(rows)[:, None]) % len(ordinary)]
        tensors = {"input_ids": ids.where(mask.bool(), tokenizer.special.pad), "attention_mask": mask}
        tensors |= {"token_type_ids": torch.zeros_like(mask), "prompt_length": torch.ones(rows, dtype=torch.long)}
        return tuple(tensors[name] for name in self.inputs)


def _pool(mode: str, states: Tensor, mask: Tensor, skipped: Tensor | None) -> Tensor:
    """Pools as `SentenceHead` does a packed batch, whichever side is padded."""
    places = mask.cumsum(1) * mask  # counted from 1, and 0 for padding
    first = 1 if skipped is None else skipped[:, None] + 1
    kept = places >= first
    if mode == "max":
        return states.masked_fill(~kept[..., None], torch.finfo(states.dtype).min).amax(1)
    if mode in ("cls", "lasttoken"):
        kept = places == (first if mode == "cls" else mask.sum(1, keepdim=True))
    weights = (kept * places if mode == "weightedmean" else kept).to(states.dtype)[..., None]
    total = weights.sum(1).clamp(min=1e-9)
    return (states * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)

"""Runs a model of a family that is not ours through transformers itself, so that any can be scored and used."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from bert_engine.models.config import HeadKind
from bert_engine.models.heads import HEADS
from bert_engine.support.errors import UserError

_ROWS = 32  # of about one length, padded together


def read_config(folder: Path, name: str) -> Any:
    import transformers

    try:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"transformers cannot read {name} either: {str(error).splitlines()[0]}") from None


class Foreign(nn.Module):
    """Takes a packed batch, as our models do."""

    def __init__(self, location: str | Path, head: HeadKind, takes_types: bool) -> None:
        import transformers

        super().__init__()
        self._head, self._takes_types = head, takes_types
        try:
            self.model, found = getattr(transformers, HEADS[head].auto_class).from_pretrained(
                location, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise UserError(f"transformers cannot load {location}: {str(error).splitlines()[0]}") from None
        if missing := [name for name in found["missing_keys"] if head != "none" or "pooler" not in name]:
            raise UserError(f"{location} lacks weights of this task, such as {min(missing)}")

    def forward(self, input_ids: Tensor, token_type_ids: Tensor, cu_seqlens: Tensor, **_: Any) -> Tensor:
        lengths = cu_seqlens.diff().tolist()
        columns = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
        columns |= {"token_type_ids": token_type_ids} if self._takes_types else {}
        split = {name: column.split(lengths) for name, column in columns.items()}
        pads = {"input_ids": self.model.config.pad_token_id or 0}
        order, results = sorted(range(len(lengths)), key=lengths.__getitem__), {}
        for start in range(0, len(order), _ROWS):
            rows = order[start : start + _ROWS]
            padded = {
                name: pad_sequence([pieces[row] for row in rows], batch_first=True, padding_value=pads.get(name, 0))
                for name, pieces in split.items()
            }
            for row, result in zip(rows, self.model(**padded)[0].float(), strict=True):
                results[row] = result[None] if self._head == "classify" else result[: lengths[row]]
        return torch.cat([results[row] for row in range(len(lengths))])

"""Runs a model of a family that is not ours through transformers itself, so that any can be scored and used."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bert_engine.models.config import HeadKind
from bert_engine.models.heads import HEADS
from bert_engine.support.errors import UserError, first_line

# Large, since only texts of equal length run together: models differ in which side they pad, and some read padding.
BATCH_TOKENS = {"cuda": 1 << 18, "cpu": 1 << 15}
_TOKENS_AT_ONCE = 1 << 13
# sentence-transformers embeds with the encoder alone.
_ENCODERS = {
    "t5": "T5EncoderModel",
    "mt5": "MT5EncoderModel",
    "umt5": "UMT5EncoderModel",
    "longt5": "LongT5EncoderModel",
}


def read_config(folder: Path, name: str) -> Any:
    import transformers

    try:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"transformers cannot read {name} either: {first_line(error)}") from None


class Foreign(nn.Module):
    """Takes a packed batch, as our models do."""

    def __init__(self, location: Path, head: HeadKind, takes_types: bool) -> None:
        import transformers

        super().__init__()
        self._head, self._takes_types = head, takes_types
        config, kind = read_config(location, str(location)), HEADS[head].auto_class
        if head == "none" and (config.is_encoder_decoder or config.model_type in _ENCODERS):
            if config.model_type not in _ENCODERS:
                raise UserError(f"{location} is a {config.model_type}, whose encoder transformers cannot load alone")
            kind = _ENCODERS[config.model_type]
        try:
            self.model, found = getattr(transformers, kind).from_pretrained(
                location, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
        except (OSError, ValueError, RuntimeError, ImportError) as error:
            raise UserError(f"transformers cannot load {location}: {first_line(error)}") from None
        if self.model.main_input_name != "input_ids":
            raise UserError(f"{location} is a {config.model_type}, which is no model of text")
        if missing := [name for name in found["missing_keys"] if head != "none" or "pooler" not in name]:
            raise UserError(f"{location} lacks weights of this task, such as {min(missing)}")
        if getattr(self.model.config, "pad_token_id", None) is None:
            self.model.config.pad_token_id = -1  # GPT-2's classifier takes no batch without one, though none is padded.

    def forward(self, input_ids: Tensor, token_type_ids: Tensor, cu_seqlens: Tensor, **_: Any) -> Tensor:
        lengths, per_sequence = cu_seqlens.diff().long(), self._head == "classify"
        width = self.model.config.hidden_size if self._head == "none" else self.model.config.num_labels
        results = torch.zeros(len(lengths) if per_sequence else len(input_ids), width, device=input_ids.device)
        for length in filter(None, lengths.unique().tolist()):
            for rows in (lengths == length).nonzero()[:, 0].split(max(1, _TOKENS_AT_ONCE // length)):
                places = cu_seqlens[rows, None] + torch.arange(length, device=rows.device)
                types = {"token_type_ids": token_type_ids[places]} if self._takes_types else {}
                output = self.model(input_ids=input_ids[places], attention_mask=torch.ones_like(places), **types)
                found = (
                    torch.stack([output.start_logits, output.end_logits], 2) if self._head == "answer" else output[0]
                )
                if found.dim() != (2 if per_sequence else 3):
                    raise UserError(f"a {self.model.config.model_type} gives no state for each token, as pooling needs")
                results[rows if per_sequence else places] = found.float()
        return results

"""A model's weights, as a run keeps and writes them."""

import json
from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor, nn

from bert_engine.runtime.checkpoint import separate_on_cpu
from bert_engine.support.atomic import replacing


def trained_state(module: nn.Module) -> dict[str, Tensor]:
    """Returns the state dict less the frozen weights."""
    frozen = {name for name, weight in module.named_parameters(remove_duplicate=False) if not weight.requires_grad}
    return {name: tensor for name, tensor in module.state_dict().items() if name not in frozen}


def save_tensors(tensors: Mapping[str, Tensor], path: Path, metadata: Mapping[str, str] | None = None) -> None:
    separate = separate_on_cpu({name: tensor.detach() for name, tensor in tensors.items()})
    with replacing(path) as draft:
        draft.touch()
        mode = draft.stat().st_mode
        save_file(separate, draft, {"format": "pt", **(metadata or {})})
        draft.chmod(mode)  # safetensors may leave it readable by its owner alone.
        _sort_metadata(draft)


def _sort_metadata(path: Path) -> None:
    """safetensors writes it in a random order, so that two files of the same weights would differ."""
    with path.open("r+b") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        file.seek(8)
        file.write(json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode().ljust(size))

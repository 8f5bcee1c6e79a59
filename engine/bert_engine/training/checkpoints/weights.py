"""A model's weights, as a run keeps and writes them."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from bert_engine.runtime.checkpoint import separate_on_cpu
from bert_engine.support.atomic import replacing


def trained_state(module: nn.Module) -> dict[str, Tensor]:
    """The state dict less the frozen weights."""
    frozen = {name for name, weight in module.named_parameters(remove_duplicate=False) if not weight.requires_grad}
    return {name: tensor for name, tensor in module.state_dict().items() if name not in frozen}


def save_tensors(tensors: Mapping[str, Tensor], path: Path, metadata: Mapping[str, str] | None = None) -> None:
    separate = separate_on_cpu({name: tensor.detach() for name, tensor in tensors.items()})
    with replacing(path) as draft:
        draft.touch()
        mode = draft.stat().st_mode
        try:
            save_file(separate, draft, {"format": "pt", **(metadata or {})})
        except SafetensorError as error:
            raise OSError(str(error)) from None
        draft.chmod(mode)  # safetensors may leave it readable by its owner alone.

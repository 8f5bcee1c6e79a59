"""A Hugging Face encoder that drops the padding once for all its layers."""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from engine.layer.packing import packed_states, packing_of, padded_states, trust
from engine.models.swap.heads import Reads
from engine.models.swap.layer import Reading, SwappedLayer
from engine.models.swap.parts import has_global_hooks, has_hooks
from engine.models.swap.subclass import Swapped
from engine.ops.dropout import draw_keys


class SwappedStack(Swapped):
    added = ("_reads", "_owners_hooks")
    _reads: Reads
    _owners_hooks: list[RemovableHandle]  # on the modules around it
    layer: torch.nn.ModuleList

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        *args: Any,
        rows_read: tuple[Reads, Tensor | None] | None = None,
        **kwargs: Any,
    ) -> Any:
        """`rows_read` comes from a head's hook: what it reads in this call, and its labels."""
        x, mask, packing = hidden_states, attention_mask, None
        reads, labels = rows_read or (self._reads, None)
        recording = torch.compiler.is_compiling() or torch.jit.is_tracing()
        can_wait = not recording and not (x.is_cuda and torch.cuda.is_current_stream_capturing())
        keep = _keys_kept(mask, x, can_wait)
        if keep is not None and can_wait and reads is not Reads.EVERY_ROW:
            kept, scored = _on_host(keep, labels)
            if kept.all():
                mask = keep = None
            elif not (scored > kept).any() and (reads is Reads.REAL_ROWS or kept[:, 0].all()):
                packing = kwargs["packing"] = packing_of(kept, x.device)
                trust(packing.cu_seqlens)

        # A hook on a layer, as for output_hidden_states, must see padded tensors. Then each layer packs its own input.
        if packing is not None and self.layer and not has_global_hooks() and all(map(_is_unwatched, self.layer)):
            kwargs["readings"] = _read_ahead(cast(list[SwappedLayer], list(self.layer)), x.device, kwargs)
            outputs = super().forward(packed_states(x, packing), None, *args, **kwargs)
            outputs.last_hidden_state = padded_states(outputs.last_hidden_state, packing, x.dtype)
        else:
            outputs = super().forward(x, mask if keep is None else _additive(keep, x.dtype), *args, **kwargs)
            outputs.last_hidden_state = outputs.last_hidden_state.to(x.dtype)
        return outputs

    def restore(self) -> None:
        for hook in self._owners_hooks:
            hook.remove()
        super().restore()


def _is_unwatched(layer: torch.nn.Module) -> bool:
    return isinstance(layer, SwappedLayer) and not has_hooks(layer) and "forward" not in vars(layer)


def _read_ahead(
    layers: list[SwappedLayer], device: torch.device, arguments: dict[str, Any]
) -> dict[torch.nn.Module, Reading] | None:
    """A step is bound by the host, where reading the layers one after another is much quicker than between launches."""
    # A layer that runs twice needs two keys, and compiled ones share their code only if it does not tell them apart.
    if len(set(layers)) < len(layers) or any(layer._compiled_call_impl for layer in layers):
        return None
    readings = [layer.read(arguments if layer is layers[0] else None) for layer in layers]
    keys = iter(draw_keys(device, sum(found.training for found in readings)))
    return {
        layer: Reading(handle, parameters, training, next(keys) if training else None)
        for layer, (handle, parameters, training, _) in zip(layers, readings, strict=True)
    }


def _additive(keep: Tensor, dtype: torch.dtype) -> Tensor:
    """As transformers' eager attention takes it. So does every other kind of layer that the stack may hold."""
    return torch.full_like(keep, torch.finfo(dtype).min, dtype=dtype).masked_fill_(keep, 0)[:, None, None]


def _keys_kept(mask: Tensor | None, x: Tensor, can_wait: bool) -> Tensor | None:
    """Bools of [batch, seq], if `mask` does nothing but hide some keys from all queries."""
    batch, seq, _ = x.shape
    if not isinstance(mask, Tensor) or mask.shape not in ((batch, 1, 1, seq), (batch, 1, seq, seq)) or not x.numel():
        return None
    mask, is_bool = mask.to(x.device), mask.dtype == torch.bool
    if is_bool and mask.shape[2] == 1:
        return mask[:, 0, 0]
    # transformers has spelt it out for each query, as when SentenceTransformer calls a model's forward past its hooks.
    if not can_wait or mask.requires_grad or not (is_bool or mask.is_floating_point()):
        return None
    keep = mask[:, 0, 0] if is_bool else mask[:, 0, 0] == 0
    return keep if (mask == (mask[:, :, :1] if is_bool else _additive(keep, mask.dtype))).all() else None


def _on_host(keep: Tensor, labels: Tensor | None) -> tuple[np.ndarray, np.ndarray]:
    """The rows that are kept, and those that a loss reads. This is the one wait of a forward."""
    if labels is None:
        kept = keep.cpu().numpy()
        return kept, kept
    kept, scored = torch.stack([keep, labels.to(keep.device).reshape(keep.shape) != -100]).cpu().numpy()
    return kept, scored

"""A Hugging Face encoder that drops the padding once for all its layers."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from bert_engine.layer.eager import back_to_back
from bert_engine.models.families.family import Family
from bert_engine.models.swap.architectures import family_of_class
from bert_engine.models.swap.heads import Reads
from bert_engine.models.swap.layer import SwappedLayer
from bert_engine.models.swap.plan import Plan, Rotation, can_wait
from bert_engine.models.swap.refusals import check_attentions
from bert_engine.models.swap.subclass import Swapped
from bert_engine.ops.dropout import draw_keys
from bert_engine.support.torch_private import has_global_hooks, is_compiled, is_intercepted

RowsRead = tuple[Reads, Tensor | None]  # from a head's hook: what it reads in this call, and its labels


class Looping(Swapped):
    """A module that loops over the layers."""

    added = ("_reads", "_owners_hooks")
    _reads: Reads
    _owners_hooks: list[RemovableHandle]  # on the modules around it

    def restore(self) -> None:
        for hook in self._owners_hooks:
            hook.remove()
        super().restore()


class SwappedStack(Looping):
    layer: nn.ModuleList

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        *args: Any,
        rows_read: RowsRead | None = None,
        rotation: Rotation | None = None,
        **kwargs: Any,
    ) -> Any:
        family, layers = cast(Family, family_of_class(self.original)), list(self.layer)
        x, mask, plan = hidden_states, attention_mask, Plan(hidden_states.dtype)
        if family.swap.old_interface:
            check_attentions(None, kwargs.get("output_attentions"))
        takes_plan = not family.swap.old_interface or all_swapped(layers)
        reads, labels = rows_read or (self._reads, None)
        waits = can_wait(x.device)
        if (keep := _keys_kept(mask, x, waits)) is not None:
            may_pack = waits and takes_plan and reads is not Reads.EVERY_ROW and family.swap.score_bias is None
            is_padded = not may_pack or plan.pack(keep, reads, labels, rotation is not None)
            is_unread = plan.packing is not None and all_swapped(layers)
            mask = additive(keep, x.dtype) if is_padded and not is_unread else None
        if rotation is not None:
            plan.rotate(rotation, x.shape[:2], x.device)
        chain(plan, layers, x.device, kwargs)
        with nullcontext() if plan.readings is None else back_to_back():
            if not family.swap.old_interface:
                outputs = super().forward(x, mask, *args, plan=plan, **kwargs)
            else:
                plan.replaces_mask, plan.mask = True, mask
                outputs = super().forward(x, plan if takes_plan else mask, *args, **kwargs)
        return with_zero_padding(outputs, plan, keep, layers)


def all_swapped(layers: Sequence[nn.Module]) -> bool:
    return all(isinstance(layer, SwappedLayer) for layer in layers)


def chain(plan: Plan, layers: Sequence[Any], device: torch.device, arguments: dict[str, Any]) -> None:
    """Lets the layers hand their states on as they are, unless a hook or `output_hidden_states` must see them."""
    if not layers or arguments.get("output_hidden_states") not in (None, False) or has_global_hooks():
        return
    # Compiled layers share their code only if it does not tell them apart.
    if not all_swapped(layers) or any(is_intercepted(one) or is_compiled(one) for one in layers):
        return
    plan.last = layers[-1]
    if torch.compiler.is_compiling() or len(set(layers)) < len(layers):  # A layer that runs twice needs two keys.
        return
    # A step is bound by the host, where reading the layers one after another is much quicker than between launches.
    readings = [layer.read(arguments if layer is layers[0] else None, plan) for layer in layers]
    keys = iter(draw_keys(device, sum(found.training for found in readings)))
    plan.readings = {
        layer: found._replace(key=next(keys)) if found.training else found
        for layer, found in zip(layers, readings, strict=True)
    }


def with_zero_padding(outputs: Any, plan: Plan, keep: Tensor | None, layers: Sequence[Any]) -> Any:
    """A pre-LN model's last norm has given its shift to the rows that were left out."""
    if plan.packing is None or keep is None or not layers or not isinstance(layers[-1], SwappedLayer):
        return outputs
    config = layers[-1]._fused.handle.config
    if not (config.pre_layer_norm and config.norm_bias):
        return outputs
    states = outputs[0] * keep[..., None]
    if isinstance(outputs, tuple):
        return states, *outputs[1:]
    outputs.last_hidden_state = states
    return outputs


def additive(keep: Tensor, dtype: torch.dtype) -> Tensor:
    """As transformers' eager attention takes it. So does every other kind of layer that the stack may hold."""
    return torch.full_like(keep, torch.finfo(dtype).min, dtype=dtype).masked_fill_(keep, 0)[:, None, None]


def _keys_kept(mask: Tensor | None, x: Tensor, waits: bool) -> Tensor | None:
    """Bools of [batch, seq], if `mask` does nothing but hide some keys from all queries."""
    batch, seq, _ = x.shape
    if not isinstance(mask, Tensor) or mask.shape not in ((batch, 1, 1, seq), (batch, 1, seq, seq)) or not x.numel():
        return None
    mask, is_bool = mask.to(x.device), mask.dtype == torch.bool
    if is_bool and mask.shape[2] == 1:
        return mask[:, 0, 0]
    # transformers has spelt it out for each query, as when SentenceTransformer calls a model's forward past its hooks.
    if not waits or mask.requires_grad or not (is_bool or mask.is_floating_point()):
        return None
    keep = mask[:, 0, 0] if is_bool else mask[:, 0, 0] == 0
    return keep if (mask == (mask[:, :, :1] if is_bool else additive(keep, mask.dtype))).all() else None

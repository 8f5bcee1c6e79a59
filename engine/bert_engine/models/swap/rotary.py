"""A bare encoder with rotary positions. Its layers are given cosines and sines, but ours need the positions."""

import functools
import inspect
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn

from bert_engine.layer.packing import Packing
from bert_engine.models.families.family import Family
from bert_engine.models.swap.architectures import family_of_class
from bert_engine.models.swap.heads import Reads
from bert_engine.models.swap.plan import Plan, Rotation, can_wait
from bert_engine.models.swap.refusals import refuse
from bert_engine.models.swap.stack import Looping, RowsRead, all_swapped, chain, with_zero_padding
from bert_engine.models.swap.subclass import Swapped


class SwappedModel(Swapped):
    """Users and libraries look at a model's class, so this one keeps more of the original's than a layer does."""

    argument_names: ClassVar[tuple[str, ...]]
    family: ClassVar[Family]

    @classmethod
    def disguise(cls, original: Any) -> dict[str, Any]:
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            if len(args) > len(self.argument_names) or any(name in kwargs for name in self.argument_names[: len(args)]):
                return original.forward(self, *args, **kwargs)  # for its TypeError
            return self._forward(**dict(zip(self.argument_names, args, strict=False)), **kwargs)

        # Trainer picks a data set's columns by the signature, and transformers finds what to record by the module.
        signature = inspect.signature(original.forward)
        named = [name for name, one in signature.parameters.items() if one.kind is one.POSITIONAL_OR_KEYWORD]
        functools.update_wrapper(forward, original.forward, updated=())
        members = {"forward": forward, "argument_names": tuple(named[1:]), "family": family_of_class(original)}
        return {**members, "__module__": original.__module__}


class SwappedRotaryModel(SwappedModel):
    """One with a stack of its own, which it tells of the rotation."""

    added = ()

    def _forward(self, **kwargs: Any) -> Any:
        rotation = Rotation(kwargs.get("position_ids"), self.family.swap.frequencies(self))
        return self.original.forward(self, rotation=rotation, **kwargs)


class SwappedLoopingModel(SwappedModel, Looping):
    """One that is its own stack. It sees the caller's mask, so transformers need not build one."""

    added = Looping.added
    _reads = Reads.EVERY_ROW  # for an instance that was made from the class, and has no swapped layers

    def _forward(self, rows_read: RowsRead | None = None, **kwargs: Any) -> Any:
        model = cast(Any, self)
        given = kwargs.get("input_ids") if kwargs.get("inputs_embeds") is None else kwargs["inputs_embeds"]
        if given is None:
            return self.original.forward(self, **kwargs)
        layers: list[nn.Module] = self.family.swap.running_layers(model)
        weight, shape = model.get_input_embeddings().weight, given.shape[:2]
        plan, keep, mask = Plan(weight.dtype), None, kwargs.get("attention_mask")
        splits = self.family.causal and _without_cache(model, kwargs)
        if mask is None or (isinstance(mask, Tensor) and mask.dim() == 2):
            plan.replaces_mask = True
            if mask is not None:
                keep = kept_tokens(mask, shape, weight.device)
                plan_padding(plan, keep, *(rows_read or (self._reads, None)))
            elif "flash" in str(model.config._attn_implementation):
                plan.packing = _flattened(kwargs, shape, weight.device)
            elif splits and kwargs.get("position_ids") is not None:
                _split_at_jumps(plan, kwargs["position_ids"].to(weight.device).expand(*shape))
            if all_swapped(layers):
                kwargs["attention_mask"] = self.family.swap.idle_mask(torch.empty(0, 0, 0, 0))
        else:
            plan.windowed = False
            for one in mask.values() if isinstance(mask, dict) else [mask]:
                if one is not None and not (isinstance(one, Tensor) and one.dim() == 4):
                    refuse(f"an attention_mask that is a {type(one).__name__}, and not a tensor of 2 or 4 dimensions")
        plan.rotate(Rotation(kwargs.get("position_ids"), None), shape, weight.device)
        shown = kwargs.get("output_hidden_states")
        shown = model.config.output_hidden_states if shown is None else shown
        chain(plan, layers, weight.device, {**kwargs, "output_hidden_states": shown})
        return with_zero_padding(self.original.forward(self, plan=plan, **kwargs), plan, keep, layers)


def kept_tokens(mask: Tensor, shape: torch.Size, device: torch.device) -> Tensor:
    if mask.shape != shape:
        raise ValueError(f"attention_mask must be [batch, seq] = {list(shape)}; got {list(mask.shape)}")
    return mask.to(device, torch.bool)


def plan_padding(plan: Plan, keep: Tensor, reads: Reads, labels: Tensor | None) -> None:
    may_pack = can_wait(keep.device) and reads is not Reads.EVERY_ROW and keep.numel() > 0
    if (not may_pack or plan.pack(keep, reads, labels, has_distances=True)) and plan.packing is None:
        plan.mask = keep.log()[:, None, None]


def _without_cache(model: Any, arguments: dict[str, Any]) -> bool:
    """Turns off the cache that a decoder's config asks for. Returns whether transformers would have had none either."""
    asked = arguments.get("use_cache")
    if asked or any(arguments.get(name) is not None for name in ("cache", "past_key_values")):
        refuse("a key-value cache for generating (use_cache, past_key_values)")
    arguments["use_cache"] = False
    return asked is not None or not model.config.use_cache or (model.training and model.gradient_checkpointing)


def _split_at_jumps(plan: Plan, positions: Tensor) -> None:
    """Without a mask or a cache, a decoder of transformers' begins a new sequence wherever the positions jump."""
    starts = positions.diff(prepend=positions[:, :1] - 2) != 1
    if not can_wait(starts.device):
        sequences = starts.cumsum(1)
        plan.mask = (sequences[:, None, :, None] == sequences[:, None, None]).log()
    elif starts[:, 1:].any():
        places, (batch, seq) = torch.arange(starts.numel(), device=starts.device), starts.shape
        offsets = torch.nn.functional.pad(places[starts.flatten()], (0, 1), value=len(places))
        plan.packing = Packing(offsets.int(), seq, places, (batch, seq))


def _flattened(arguments: dict[str, Any], shape: torch.Size, device: torch.device) -> Packing | None:
    """FlashAttention takes several sequences in one row, as DataCollatorWithFlattening and SentenceTransformer make."""
    if (offsets := arguments.get("cu_seq_lens_q")) is not None:
        longest, places = arguments.get("max_length_q") or shape[1], torch.arange(shape.numel(), device=device)
        return Packing(offsets.to(device), int(longest), places, (shape[0], shape[1]))
    positions = arguments.get("position_ids")
    if positions is not None and shape[0] == 1 and can_wait(device) and (positions.diff() < 0).any():
        refuse("position_ids that start again under FlashAttention without cu_seq_lens_q (return_flash_attn_kwargs)")
    return None

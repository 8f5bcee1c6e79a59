"""A Hugging Face layer that runs on the fused one, with its own parameters."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bert_engine.layer.config import TransformerConfig
from bert_engine.layer.functional import explain_layer, run_layer
from bert_engine.layer.handle import LayerHandle
from bert_engine.layer.packing import packed_states, padded_states
from bert_engine.models.families.family import Family
from bert_engine.models.swap import parts as reading
from bert_engine.models.swap.architectures import Step, family_of_class, steps_of
from bert_engine.models.swap.parts import Rates, Settings
from bert_engine.models.swap.plan import Plan, Reading
from bert_engine.models.swap.refusals import check_attentions, check_implementation, refuse
from bert_engine.models.swap.subclass import Swapped, class_before_swap
from bert_engine.support.torch_private import forward_hooks, has_global_hooks

_NO_DROPOUT = Rates(0.0, 0.0, 0.0)
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Fused(NamedTuple):
    """A C++ layer, and what was read from the module to make it."""

    family: Family
    home: str
    settings: Settings
    rates: Rates
    handle: LayerHandle
    steps: tuple[Step, ...] = ()


def fuse(layer: nn.Module, options: dict[str, bool]) -> Fused:
    """Refuses a layer that cannot be run faithfully. It changes nothing."""
    kind = class_before_swap(layer)
    family = family_of_class(kind)
    assert family is not None
    layout, home, steps = family.layout, kind.__module__, steps_of(family.layout)
    parts, _ = reading.parts_of(layer, layout, steps, home)
    settings, rates = reading.settings_of(parts, family), reading.rates_of(parts, family, even_in_eval=True)
    _check_config(parts[layout.attention], family, None)
    for parameter in layer.parameters():
        if parameter.dtype not in _DTYPES:
            refuse(f"{parameter.dtype} weights")
    if isinstance(layer, SwappedLayer):
        handle = layer._fused.handle
    else:
        # A pre-LN text model's residual grows far beyond what half precision resolves.
        pre, fp32 = layout.pre_layer_norm, layout.pre_layer_norm and family.has_text
        handle = LayerHandle(TransformerConfig(**settings._asdict(), pre_layer_norm=pre, fp32_residual=fp32))
    return Fused(family, home, settings, rates, _adjusted(handle, settings, rates).with_options(**options), steps)


def _adjusted(handle: LayerHandle, settings: Settings, rates: Rates) -> LayerHandle:
    config = dataclasses.replace(
        handle.config, **settings._asdict(), attn_dropout_ratio=rates.attention, hidden_dropout_ratio=rates.output
    )
    return dataclasses.replace(
        handle, config=config, attention_output_dropout=rates.attention_output, activation_dropout=rates.activation
    )


def _check_config(attention: nn.Module, family: Family, output_attentions: bool | None) -> None:
    config = vars(attention).get("config")
    check_attentions(config, output_attentions)
    if not family.swap.model_loops:  # Else the swap sees the caller's own mask.
        check_implementation(config)


class SwappedLayer(Swapped):
    added = ("_fused",)
    _fused: Fused

    def forward(
        self, hidden_states: Tensor, attention_mask: Any = None, *args: Any, plan: Plan | None = None, **kwargs: Any
    ) -> Any:
        family = self._fused.family
        if family.swap.disentangled:
            return self._run_disentangled(hidden_states, *args, **kwargs), None
        if isinstance(attention_mask, Plan):  # from a stack that passes no keywords on
            plan = attention_mask
        # The first two of `args` are for cross-attention, which transformers too ignores in an encoder.
        if (args[2] if len(args) > 2 else kwargs.get("cache", kwargs.get("past_key_values"))) is not None:
            refuse("a key-value cache (past_key_values)")
        if kwargs.get("is_causal") not in (None, family.causal):
            refuse("is_causal")
        mask = plan.mask if plan is not None and plan.replaces_mask else attention_mask
        if family.swap.score_bias is not None:
            bias = args[0] if args else kwargs.get(family.swap.score_bias)
            mask = mask if bias is None else _plus(bias, mask)
        if family.swap.old_interface and args and args[-1] is True:
            check_attentions(None, True)
        output = self._run(hidden_states, mask, plan, kwargs)
        return (output,) if family.swap.old_interface else output

    def _run_disentangled(
        self,
        x: Tensor,
        query_states: Any = None,
        relative_pos: Any = None,
        rel_embeddings: Any = None,
        *_: Any,
        **__: Any,
    ) -> Tensor:
        """Its stack passes the plan in place of the relative positions."""
        if query_states is not None or not isinstance(relative_pos, Plan):
            refuse("a call of DeBERTa's layer from outside its encoder, or with query_states or a relative_pos")
        return self._run(x, relative_pos.mask, relative_pos, {}, rel_embeddings)

    def _run(
        self, x: Tensor, mask: Tensor | None, plan: Plan | None, kwargs: dict[str, Any], table: Tensor | None = None
    ) -> Tensor:
        ahead = None if plan is None else plan.readings
        handle, parameters, adapters, training, position_dropout, key = (
            self.read(kwargs, plan) if ahead is None else ahead[self]
        )
        arguments: dict[str, Any] = {"training": training, "key": key, "adapters": adapters}
        config, dtype, packing = handle.config, x.dtype, None if plan is None else plan.packing
        if table is not None:
            arguments |= {"relative_embeddings": table, "relative_dropout": position_dropout}
        if config.rotary_theta is not None:
            if plan is None or plan.rotation is None:
                refuse("a call of a rotary layer from outside its model, which alone knows the positions")
            arguments |= {"positions": plan.rotation.positions, "frequencies": plan.rotation.frequencies}
            arguments["causal"] = self._fused.family.causal and (plan.windowed or mask is None)
        if packing is not None:
            mask, arguments["cu_seqlens"], arguments["max_seqlen"] = None, packing.cu_seqlens, packing.max_seqlen
            if x.dim() == 3:
                x = packed_states(x, packing, torch.float32 if config.fp32_residual else None)
        elif config.fp32_residual:
            x = x.float()
        output = run_layer(handle, parameters, x, mask, **arguments)

        # Under autocast transformers' hidden states are fp32. Between layers that nobody watches, ours need not be.
        if plan is None:
            return output.to(dtype) if config.fp32_residual or forward_hooks(self) or has_global_hooks() else output
        if plan.last is not None:
            if plan.last is not self:
                return output
            dtype = plan.dtype
        return output.to(dtype) if packing is None else padded_states(output, packing, dtype)

    def read(self, arguments: dict[str, Any] | None, plan: Plan | None = None) -> Reading:
        """The model's config is checked with the keyword `arguments` of the call, if they are given."""
        fused = self._fused
        family, layout = fused.family, fused.family.layout
        parts, adapters = reading.parts_of(self, layout, fused.steps, fused.home)
        if arguments is not None:
            _check_config(parts[layout.attention], family, arguments.get("output_attentions"))
        settings, rates = reading.settings_of(parts, family), reading.rates_of(parts, family)
        if plan is not None and not plan.windowed:
            settings = settings._replace(window=None)
        training = rates != _NO_DROPOUT or any(adapter.dropout for adapter in adapters)
        if settings != fused.settings or (training and rates != fused.rates):
            self._follow(settings, rates)
        return Reading(self._fused.handle, reading.parameters_of(parts, layout), adapters, training, rates.positions)

    @torch.compiler.disable
    def _follow(self, settings: Settings, rates: Rates) -> None:
        handle = _adjusted(self._fused.handle, settings, rates)
        self._fused = self._fused._replace(settings=settings, rates=rates, handle=handle)

    def explain(self, x: Tensor, attention_mask: Tensor | None = None, **arguments: Any) -> str:
        """As `TransformerLayer.explain`."""
        found = self.read(None)
        arguments.setdefault("causal", self._fused.family.causal)
        return explain_layer(found.handle, found.parameters, x, attention_mask, adapters=found.adapters, **arguments)

    def set_options(self, **options: bool) -> None:
        """For the Engine."""
        self._fused = self._fused._replace(handle=self._fused.handle.with_options(**options))

    def half_precision_parameters(self) -> list[Tensor]:
        """For the Engine. Each call joins separate pieces in a copy anyway, and the kernels read the norms in fp32."""
        return [parameter for pieces in self._linears() if len(pieces) == 1 for parameter in pieces[0].parameters()]

    def _matrices(self) -> list[tuple[Tensor, ...]]:
        """As `TransformerLayer._matrices`."""
        return [tuple(piece.weight for piece in pieces) for pieces in self._linears()]

    def _linears(self) -> list[list[Any]]:
        """The modules that make up each of the four products."""
        fused = self._fused
        layout = fused.family.layout
        parts, _ = reading.parts_of(self, layout, fused.steps, fused.home)
        groups = (layout.qkv, (layout.attention_output,), layout.intermediate, (layout.output,))
        return [[parts[path] for path in paths] for paths in groups]

    def __setstate__(self, state: dict[str, Any]) -> None:
        """What follows from the class is not taken from a pickle, which may be an older release's."""
        super().__setstate__(state)
        family = family_of_class(self.original)
        assert family is not None
        self._fused = self._fused._replace(family=family, steps=steps_of(family.layout))

    def extra_repr(self) -> str:
        return "fused by bert-engine"


def _plus(bias: Tensor, mask: Tensor | None) -> Tensor:
    """transformers adds even a mask of bools, but means one to keep keys."""
    return bias if mask is None else bias + (mask.log() if mask.dtype == torch.bool else mask)

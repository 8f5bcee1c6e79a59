"""A Hugging Face layer that runs on the fused one, with its own parameters."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks

from engine.layer.config import TransformerConfig
from engine.layer.functional import explain_layer, run_layer
from engine.layer.handle import LayerHandle
from engine.layer.packing import Packing, packed_states, padded_states
from engine.models.swap import parts as reading
from engine.models.swap.architectures import Layout, architecture_of
from engine.models.swap.parts import Parts, Rates, Settings, refuse
from engine.models.swap.subclass import Swapped, class_before_swap

_NO_DROPOUT = Rates(0.0, 0.0, 0.0)


class Fused(NamedTuple):
    """A C++ layer, and what was read from the module to make it."""

    layout: Layout
    home: str
    settings: Settings
    rates: Rates
    handle: LayerHandle


class Reading(NamedTuple):
    """What one call of a layer runs with."""

    handle: LayerHandle
    parameters: list[Tensor]
    training: bool
    key: Tensor | None = None  # for its dropout, if that was drawn ahead


def fuse(layer: nn.Module, options: dict[str, bool]) -> Fused:
    """Refuses a layer that cannot be run faithfully. It changes nothing."""
    kind = class_before_swap(layer)
    architecture = architecture_of(kind)
    assert architecture is not None
    layout, home = architecture.layout, kind.__module__
    parts = reading.parts_of(layer, layout, home)
    settings, rates = reading.settings_of(parts, layout), reading.rates_of(parts, layout, even_in_eval=True)
    reading.check_config(parts[layout.attention].config)
    reading.check_types(reading.parameters_of(parts, layout))
    if isinstance(layer, SwappedLayer):
        handle = layer._fused.handle
    else:
        handle = LayerHandle(TransformerConfig(**settings._asdict(), pre_layer_norm=layout.pre_layer_norm))
    return Fused(layout, home, settings, rates, _adjusted(handle, settings, rates).with_options(**options))


def _adjusted(handle: LayerHandle, settings: Settings, rates: Rates) -> LayerHandle:
    config = dataclasses.replace(
        handle.config, **settings._asdict(), attn_dropout_ratio=rates.attention, hidden_dropout_ratio=rates.output
    )
    return dataclasses.replace(handle, config=config, attention_output_dropout=rates.attention_output)


class SwappedLayer(Swapped):
    added = ("_fused",)
    _fused: Fused

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        *args: Any,
        packing: Packing | None = None,
        readings: dict[nn.Module, Reading] | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """With a `packing`, the padded rows are left out; `hidden_states` may already be without them."""
        # The first two of `args` are for cross-attention, which transformers too ignores in an encoder.
        if (args[2] if len(args) > 2 else kwargs.get("cache", kwargs.get("past_key_values"))) is not None:
            refuse("a key-value cache (past_key_values)")
        if kwargs.get("is_causal"):
            refuse("is_causal")

        handle, parameters, training, key = self.read(kwargs) if readings is None else readings[self]
        if packing is None:
            output = run_layer(handle, parameters, hidden_states, attention_mask, training=training)
        else:
            padded = hidden_states.dim() == 3
            output = run_layer(
                handle,
                parameters,
                packed_states(hidden_states, packing) if padded else hidden_states,
                training=training,
                cu_seqlens=packing.cu_seqlens,
                max_seqlen=packing.max_seqlen,
                key=key,
            )
            output = padded_states(output, packing, output.dtype) if padded else output
        # Under autocast transformers' hidden states are fp32. Between layers that nobody watches, ours need not be.
        return output.to(hidden_states.dtype) if self._forward_hooks or _global_forward_hooks else output

    def read(self, arguments: dict[str, Any] | None) -> Reading:
        """The model's config is checked with the keyword `arguments` of the call, if they are given."""
        layout, parts = self._fused.layout, self._parts()
        if arguments is not None:
            reading.check_config(parts[layout.attention].config, arguments.get("output_attentions"))
        settings, rates = reading.settings_of(parts, layout), reading.rates_of(parts, layout)
        training = rates != _NO_DROPOUT
        if settings != self._fused.settings or (training and rates != self._fused.rates):
            self._follow(settings, rates)
        return Reading(self._fused.handle, reading.parameters_of(parts, layout), training)

    def _parts(self) -> Parts:
        return reading.parts_of(self, self._fused.layout, self._fused.home)

    def _parameters_to_run(self) -> list[Tensor]:
        return reading.parameters_of(self._parts(), self._fused.layout)

    @torch.compiler.disable
    def _follow(self, settings: Settings, rates: Rates) -> None:
        handle = _adjusted(self._fused.handle, settings, rates)
        self._fused = self._fused._replace(settings=settings, rates=rates, handle=handle)

    def explain(self, x: Tensor, attention_mask: Tensor | None = None, **arguments: Any) -> str:
        """As `TransformerLayer.explain`."""
        return explain_layer(self._fused.handle, self._parameters_to_run(), x, attention_mask, **arguments)

    def set_options(self, **options: bool) -> None:
        """For the Engine."""
        self._fused = self._fused._replace(handle=self._fused.handle.with_options(**options))

    def half_precision_parameters(self) -> list[Tensor]:
        """For the Engine. Each call joins Q, K and V in a copy anyway, and the kernels read the norms in fp32."""
        parts = self._parts()
        return [parameter for path in self._fused.layout.linears[3:] for parameter in parts[path].parameters()]

    def extra_repr(self) -> str:
        return "fused by bert-engine"

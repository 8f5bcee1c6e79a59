"""TransformerLayer, the module that owns a layer's weights."""

import copy
import os
from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from engine.layer.config import DTYPES, TransformerConfig, read_config
from engine.layer.functional import explain_layer, run_layer
from engine.layer.handle import LayerHandle
from engine.native import extension

_WEIGHTS = (
    "attn_qkvw", "attn_qkvb", "attn_ow", "attn_ob", "attn_nw", "attn_nb",
    "inter_w", "inter_b", "output_w", "output_b", "norm_w", "norm_b",
)  # fmt: skip


class TransformerLayer(nn.Module):
    """One encoder layer: attention and feed-forward, each with dropout, a residual connection and a norm."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        if not isinstance(config, TransformerConfig):
            raise TypeError(
                f"config must be a TransformerConfig; got {type(config).__name__}, which is for create_layer"
            )
        self._handle = LayerHandle(config)
        hidden, inner = config.hidden_size, config.intermediate_size
        wide = 2 * inner if extension().is_gated(config.activation) else inner

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, dtype=DTYPES[config.dtype]))

        self.attn_qkvw, self.attn_qkvb = parameter(3 * hidden, hidden), parameter(3 * hidden)
        self.attn_ow, self.attn_ob = parameter(hidden, hidden), parameter(hidden)
        self.attn_nw, self.attn_nb = parameter(hidden), parameter(hidden)
        self.inter_w, self.inter_b = parameter(wide, hidden), parameter(wide)
        self.output_w, self.output_b = parameter(hidden, inner), parameter(hidden)
        self.norm_w, self.norm_b = parameter(hidden), parameter(hidden)
        self.reset_parameters()

    @property
    def config(self) -> TransformerConfig:
        return self._handle.config

    @property
    def layer_id(self) -> int:
        """Its id in the C++ registry."""
        return self._handle.id

    def reset_parameters(self) -> None:
        for weight in (self.attn_qkvw, self.attn_ow, self.inter_w, self.output_w):
            nn.init.normal_(weight, std=self._handle.config.initializer_range)
        for scale in (self.attn_nw, self.norm_w):
            nn.init.ones_(scale)
        for bias in self._weights()[1::2]:
            nn.init.zeros_(bias)

    def forward(
        self,
        x: Tensor,
        attention_mask: Tensor | None = None,
        causal: bool = False,
        *,
        cu_seqlens: Tensor | None = None,
        max_seqlen: int | None = None,
    ) -> Tensor:
        """`x` is [batch, seq, hidden], or [tokens, hidden] with `cu_seqlens`. The result has its shape."""
        return run_layer(
            self._handle,
            self._weights(),
            x,
            attention_mask,
            training=self.training,
            causal=causal,
            cu_seqlens=cu_seqlens,
            max_seqlen=max_seqlen,
        )

    def explain(
        self,
        x: Tensor,
        attention_mask: Tensor | None = None,
        causal: bool = False,
        *,
        cu_seqlens: Tensor | None = None,
        max_seqlen: int | None = None,
    ) -> str:
        """Which kernels a call with these arguments takes, and why."""
        return explain_layer(
            self._handle,
            self._weights(),
            x,
            attention_mask,
            causal=causal,
            cu_seqlens=cu_seqlens,
            max_seqlen=max_seqlen,
        )

    def set_options(self, **options: bool) -> None:
        """For the Engine. A backward that is pending keeps the options of its forward."""
        self._handle = self._handle.with_options(**options)

    def half_precision_parameters(self) -> list[Tensor]:
        """For the Engine: all but the norms', which the kernels read in fp32."""
        weights = self._weights()
        return [*weights[:4], *weights[6:10]]

    def _weights(self) -> list[Any]:
        """A module's attribute look-up is slow, and needed only for a weight that was pruned or parametrized."""
        own = self._parameters
        return [own[name] if name in own else getattr(self, name) for name in _WEIGHTS]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._handle = copy.copy(self._handle)  # so that even a shallow copy has a layer of its own

    def extra_repr(self) -> str:
        shown = ("hidden_size", "heads", "intermediate_size", "activation", "pre_layer_norm")
        return ", ".join(f"{name}={getattr(self._handle.config, name)}" for name in shown)


@runtime_checkable
class ForeignConfig(Protocol):
    """Another library's config, which builds a layer with that library's meanings."""

    def _create_layer(self) -> TransformerLayer: ...


def create_layer(
    config: TransformerConfig | ForeignConfig | Mapping[str, Any] | str | os.PathLike[str],
) -> TransformerLayer:
    """A layer from a config, a DeepSpeedTransformerConfig, a mapping, or the path of a YAML or JSON file."""
    if isinstance(config, TransformerConfig):
        return TransformerLayer(config)
    if isinstance(config, Mapping | str | os.PathLike):
        return TransformerLayer(read_config(config))
    if isinstance(config, ForeignConfig):
        return config._create_layer()
    raise TypeError(f"create_layer takes a TransformerConfig, a mapping or a path; got {type(config).__name__}")

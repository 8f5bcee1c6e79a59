"""TransformerLayer, the module that owns a layer's weights."""

import copy
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from bert_engine.layer.adapters import Adapter
from bert_engine.layer.config import DTYPES, TransformerConfig, read_config
from bert_engine.layer.functional import explain_layer, run_layer
from bert_engine.layer.handle import LayerHandle
from bert_engine.support.torch_private import own_parameters


class TransformerLayer(nn.Module):
    """One encoder layer: attention and feed-forward, each with dropout, a residual connection and a norm."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...  # the parameters, which the table names

    def __init__(
        self,
        config: TransformerConfig,
        *,
        attention_output_dropout: float | None = None,
        activation_dropout: float = 0.0,
    ) -> None:
        """The rates are for models whose dropout lies elsewhere than BERT's; docs/layer.md says where."""
        super().__init__()
        if not isinstance(config, TransformerConfig):
            raise TypeError(
                f"config must be a TransformerConfig; got {type(config).__name__}, which is for create_layer"
            )
        self._handle = LayerHandle(config, attention_output_dropout, activation_dropout=activation_dropout)
        for name, shape, _, present, _ in self._handle.layout:
            parameter = nn.Parameter(torch.empty(shape, dtype=DTYPES[config.dtype])) if present else None
            self.register_parameter(name, parameter)
        self.reset_parameters()

    @property
    def config(self) -> TransformerConfig:
        return self._handle.config

    @property
    def layer_id(self) -> int:
        """Its id in the C++ registry."""
        return self._handle.id

    def reset_parameters(self) -> None:
        for weight in self._with_role("weight"):
            nn.init.normal_(weight, std=self._handle.config.initializer_range)
        for scale in self._with_role("scale"):
            nn.init.ones_(scale)
        for offset in self._with_role("bias", "shift"):
            nn.init.zeros_(offset)

    def forward(
        self,
        x: Tensor,
        attention_mask: Tensor | None = None,
        causal: bool = False,
        *,
        cu_seqlens: Tensor | None = None,
        max_seqlen: int | None = None,
        positions: Tensor | None = None,
        frequencies: Tensor | None = None,
        adapters: Sequence[Adapter] = (),
        relative_embeddings: Tensor | None = None,
        dropout_key: Tensor | None = None,
        rows: Tensor | None = None,
    ) -> Tensor:
        """`x` is [batch, seq, hidden], or [tokens, hidden] with `cu_seqlens`. The result has its shape.

        `rows` picks the tokens of a packed `x` that the result is for. Past attention, no other token is computed.
        """
        return run_layer(
            self._handle,
            self._weights(),
            x,
            attention_mask,
            training=self.training,
            causal=causal,
            cu_seqlens=cu_seqlens,
            max_seqlen=max_seqlen,
            positions=positions,
            frequencies=frequencies,
            adapters=adapters,
            relative_embeddings=relative_embeddings,
            key=dropout_key,
            rows=rows,
        )

    def explain(
        self,
        x: Tensor,
        attention_mask: Tensor | None = None,
        causal: bool = False,
        *,
        cu_seqlens: Tensor | None = None,
        max_seqlen: int | None = None,
        **others: Any,
    ) -> str:
        """Which kernels a call with these arguments takes, and why."""
        batch = {"causal": causal, "cu_seqlens": cu_seqlens, "max_seqlen": max_seqlen}
        return explain_layer(self._handle, self._weights(), x, attention_mask, **batch, **others)

    @property
    def drops_out(self) -> bool:
        """For a model, which draws the `dropout_key` of all such layers in one launch."""
        return self.training and self._handle.has_dropout

    def parameter_blocks(self) -> list[tuple[Tensor | None, tuple[int, ...]]]:
        """For the Engine: each parameter, with the rows of each matrix that is stacked in it."""
        return [(weight, tuple(row.blocks)) for row, weight in zip(self._handle.layout, self._weights(), strict=True)]

    def set_options(self, **options: bool) -> None:
        """For the Engine. A backward that is pending keeps the options of its forward."""
        self._handle = self._handle.with_options(**options)

    def half_precision_parameters(self) -> list[Tensor]:
        """For the Engine: all but the norms', which the kernels read in fp32."""
        return self._with_role("weight", "bias")

    def _matrices(self) -> list[tuple[Tensor, ...]]:
        """For the Engine: the pieces of each product's weight."""
        return [(weight,) for weight in self._with_role("weight")]

    def _with_role(self, *roles: str) -> list[Tensor]:
        rows = zip(self._handle.layout, self._weights(), strict=True)
        return [tensor for row, tensor in rows if row.role in roles and tensor is not None]

    def _weights(self) -> list[Any]:
        """A module's attribute look-up is slow, and needed only for a weight that was pruned or parametrized."""
        own = own_parameters(self)
        return [own[name] if name in own else getattr(self, name) for name in self._handle.names]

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

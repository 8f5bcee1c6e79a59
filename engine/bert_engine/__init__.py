"""A fast training runtime for BERT-style encoders."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bert_engine.api import load as load
    from bert_engine.api import train as train
    from bert_engine.layer.config import TransformerConfig as TransformerConfig
    from bert_engine.layer.handle import live_layers as live_layers
    from bert_engine.layer.module import TransformerLayer as TransformerLayer
    from bert_engine.layer.module import create_layer as create_layer
    from bert_engine.layer.packing import pack as pack
    from bert_engine.layer.packing import unpack as unpack
    from bert_engine.models.swap.replace import replace_layers as replace_layers
    from bert_engine.models.swap.replace import restore_layers as restore_layers
    from bert_engine.ops.dense import dense_no_bias_function as dense_no_bias_function
    from bert_engine.ops.dense import fused_dense_function as fused_dense_function
    from bert_engine.ops.dense import fused_dense_gelu_dense_function as fused_dense_gelu_dense_function
    from bert_engine.ops.dense import geglu_linear as geglu_linear
    from bert_engine.ops.dense import glu_linear as glu_linear
    from bert_engine.ops.dense import swiglu_linear as swiglu_linear
    from bert_engine.ops.modules import Activation as Activation
    from bert_engine.ops.modules import FusedDense as FusedDense
    from bert_engine.ops.modules import FusedDenseGeluDense as FusedDenseGeluDense
    from bert_engine.ops.modules import FusedLinear as FusedLinear
    from bert_engine.runtime.engine import Engine as Engine
    from bert_engine.runtime.engine import initialize as initialize

# Each name is imported on first use, so that the command line answers at once and the layer waits for nothing of a run.
_NAMES = {
    "api": ["load", "train"],
    "layer.config": ["TransformerConfig"],
    "layer.handle": ["live_layers"],
    "layer.module": ["TransformerLayer", "create_layer"],
    "layer.packing": ["pack", "unpack"],
    "models.swap.replace": ["replace_layers", "restore_layers"],
    "runtime.engine": ["Engine", "initialize"],
    "ops.dense": [
        "dense_no_bias_function",
        "fused_dense_function",
        "fused_dense_gelu_dense_function",
        "geglu_linear",
        "glu_linear",
        "swiglu_linear",
    ],
    "ops.modules": ["Activation", "FusedDense", "FusedDenseGeluDense", "FusedLinear"],
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names}
if not TYPE_CHECKING:  # A type checker would take it for empty.
    __all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name in ("ops", "compat", "migrations"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(_HOMES)

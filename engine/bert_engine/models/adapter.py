"""LoRA on one of our models: an adapter for each linear module of transformers' layer, so that PEFT loads them."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from bert_engine.layer.adapters import Adapter
from bert_engine.models.config import EncoderConfig, Lora
from bert_engine.models.encoder import Encoder
from bert_engine.models.families import family_of
from bert_engine.models.heads import HEADS
from bert_engine.models.huggingface.hf_names import blocks_of, layer_path, names_of

# For each target: the layer's weight, and the block of its rows; None for all of them.
_PLACES = {
    "qkv": ("attn_qkvw", None),
    "query": ("attn_qkvw", 0),
    "key": ("attn_qkvw", 1),
    "value": ("attn_qkvw", 2),
    "attention_output": ("attn_ow", None),
    "intermediate": ("inter_w", None),
    "gate": ("inter_w", 0),
    "up": ("inter_w", 1),
    "output": ("output_w", None),
}
_TRAINED = ("head", "head_norm", "classifier", "pooler", "next_sentence")  # The decoder is as large as the embeddings.
_PEFT_PREFIX = "base_model.model."


def _adapted_rows(weight: Tensor, target: str, config: EncoderConfig) -> Tensor:
    name, block = _PLACES[target]
    return weight if block is None else blocks_of(name, weight, 2, config)[block]


class _Pair(nn.Module):
    """It starts as PEFT's does, and adds nothing then."""

    def __init__(self, weight: Tensor, rank: int) -> None:
        super().__init__()
        rows, columns = weight.shape
        self.a = nn.Parameter(nn.init.kaiming_uniform_(torch.empty(rank, columns), a=math.sqrt(5)))
        self.b = nn.Parameter(torch.zeros(rows, rank))


class _LayerAdapters(nn.ModuleDict):
    def __init__(self, layer: nn.Module, config: EncoderConfig, lora: Lora) -> None:
        super().__init__()
        for target in family_of(config).layout.linears:
            self[target] = _Pair(_adapted_rows(layer.get_parameter(_PLACES[target][0]), target, config), lora.rank)
        self.settings = lora

    def forward(self) -> list[Adapter]:
        pairs: Any = self.items()
        return [Adapter(target, pair.a, pair.b, self.settings.scale, self.settings.dropout) for target, pair in pairs]


def attach(model: Encoder, lora: Lora) -> None:
    """Gives each layer its adapters, and freezes all else but the head."""
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.partition(".")[0] in _TRAINED)
    for layer in model.layers:
        layer.add_module("lora", _LayerAdapters(layer, model.config, lora))


def _pairs(state: Mapping[str, Tensor], config: EncoderConfig) -> Iterator[tuple[int, str, Tensor, Tensor]]:
    for index in range(config.num_hidden_layers):
        for target in family_of(config).layout.linears:
            name = f"layers.{index}.lora.{target}"
            yield index, target, state[f"{name}.a"], state[f"{name}.b"]


def merged(state: Mapping[str, Tensor], config: EncoderConfig) -> dict[str, Tensor]:
    """The state dict of the same model without adapters, in fp32 where they were."""
    plain = {name: tensor for name, tensor in state.items() if ".lora." not in name}
    if config.lora is None:
        if len(plain) < len(state):
            raise ValueError("these weights have adapters, so the config needs its lora to merge them")
        return plain
    for index, target, a, b in _pairs(state, config):
        weight, block = _PLACES[target]
        name = f"layers.{index}.{weight}"
        if not block:
            plain[name] = state[name].detach().to("cpu", torch.float32, copy=True)
        _adapted_rows(plain[name], target, config).addmm_(b.detach().cpu(), a.detach().cpu(), alpha=config.lora.scale)
    return plain


def peft_files(
    state: Mapping[str, Tensor], config: EncoderConfig, base_name: str
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The contents of adapter_config.json and adapter_model.safetensors. `state` needs only what was trained."""
    assert config.lora is not None
    names, paths = names_of(config), family_of(config).layout.linears
    tensors: dict[str, Tensor] = {}
    for index, target, a, b in _pairs(state, config):
        module = f"{layer_path(config, index)}.{paths[target]}"
        tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    heads = {names[name][0]: tensor for name, tensor in state.items() if name.partition(".")[0] in _TRAINED}
    # PEFT always wraps a module called `classifier` whole, whatever it holds.
    modules = {"classifier" if name.startswith("classifier.") else name.rpartition(".")[0] for name in heads}
    settings = {
        "peft_type": "LORA",
        "task_type": HEADS[config.head].peft_task,
        "base_model_name_or_path": base_name,
        "r": config.lora.rank,
        "lora_alpha": config.lora.alpha,
        "lora_dropout": config.lora.dropout,
        "target_modules": rf".*\.\d+\.({'|'.join(paths.values())})",
        "modules_to_save": sorted(modules) or None,
        "inference_mode": True,
    }
    return settings, {_PEFT_PREFIX + name: tensor for name, tensor in (tensors | heads).items()}

"""From an encoder's states to one vector a sequence, as a `Recipe` says."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bert_engine.data.batches import PackedBatch
from bert_engine.models.encoder import Encoder
from bert_engine.models.huggingface.folders import WEIGHTS_FILE, find_weights
from bert_engine.models.huggingface.sentence_modules import Module
from bert_engine.models.huggingface.weight_files import read_weight_file
from bert_engine.models.pooling import first_places, mean_tokens, rows_of, sequence_of_tokens
from bert_engine.support.errors import UserError
from bert_engine.tasks.search.recipe import Recipe

_PREFIX = "sentence."  # of a `SentenceHead` in its model
_OF_ONE_TOKEN = ("cls", "lasttoken")  # among the ways of pooling
_ACTIVATIONS = (
    *("Identity", "Sigmoid", "LogSigmoid", "Softmax", "LogSoftmax", "Tanh", "Softsign", "Softplus"),
    *("ReLU", "ReLU6", "LeakyReLU", "GELU", "SiLU", "ELU", "SELU", "Mish"),
)


class SentenceHead(nn.Module):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self._recipe = recipe
        self.later = nn.Sequential(*(_LATER[module.kind](module) for module in recipe.later))
        for index, module in enumerate(recipe.later):
            if module.kind != "Normalize" and recipe.folder:
                _load(self.later[index], recipe.folder / module.path)

    def width(self, hidden: int) -> int:
        widths = [module.settings["out_features"] for module in self._recipe.later if module.kind == "Dense"]
        return widths[-1] if widths else hidden * len(self._recipe.pooling)

    def run(self, model: nn.Module, batch: PackedBatch) -> Tensor:
        """Runs `model` and pools. Where one token stands for a sequence, our last layer computes no other."""
        mode, *others = self._recipe.pooling
        if others or mode not in _OF_ONE_TOKEN or not isinstance(model, Encoder):
            return self(batch.through(model), batch)
        pooled = batch.through(model, rows=self._places(mode, batch, len(batch["input_ids"])))
        with torch.autocast(pooled.device.type, enabled=False):
            return self.later(pooled.float())

    def forward(self, states: Tensor, batch: PackedBatch) -> Tensor:
        """In fp32. A recipe that does not pool the prompt needs `batch["skipped"]`: each sequence's tokens of it."""
        with torch.autocast(states.device.type, enabled=False):
            pooled = [self._pool(mode, states, batch).float() for mode in self._recipe.pooling]
            return self.later(torch.cat(pooled, 1) if pooled[1:] else pooled[0])

    def _places(self, mode: str, batch: PackedBatch, tokens: int) -> Tensor:
        starts = batch["cu_seqlens"]
        if mode == "lasttoken":
            return (starts[1:].long() - 1).clamp(min=0)
        first = first_places(starts, tokens)
        return first if self._recipe.pools_prompt else (first + batch["skipped"]).clamp(max=tokens - 1)

    def _pool(self, mode: str, states: Tensor, batch: PackedBatch) -> Tensor:
        starts, tokens, whole = batch["cu_seqlens"], len(states), self._recipe.pools_prompt
        if mode == "mean" and whole:
            return mean_tokens(states, starts)
        if mode in _OF_ONE_TOKEN:
            return rows_of(states, self._places(mode, batch, tokens))
        skipped = torch.zeros_like(starts[1:]) if whole else batch["skipped"]
        owners, positions = sequence_of_tokens(starts, tokens), batch["position_ids"]
        kept = (positions >= skipped[owners])[:, None]
        if mode == "max":
            values = states.float().masked_fill(~kept, -torch.inf)
            places = owners[:, None].expand_as(values)
            return values.new_zeros(len(skipped), values.shape[1]).scatter_reduce(
                0, places, values, "amax", include_self=False
            )
        weights = kept * (positions[:, None] + 1.0) if mode == "weightedmean" else kept.float()
        mean = mean_tokens(states * weights, starts) / mean_tokens(weights, starts).clamp(min=1e-9)
        return mean * (starts.diff() - skipped).sqrt()[:, None] if mode == "mean_sqrt_len_tokens" else mean


class _Normalize(nn.Module):
    def __init__(self, _: Module) -> None:
        super().__init__()

    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=1)


def _dense(module: Module) -> nn.Module:
    settings = module.settings
    linear = nn.Linear(settings["in_features"], settings["out_features"], settings.get("bias", True))
    activation = activation_named(settings.get("activation_function", "torch.nn.Tanh"), f"the module {module.path}")
    return nn.Sequential(OrderedDict(linear=linear, activation_function=activation))


def _layer_norm(module: Module) -> nn.Module:
    return nn.Sequential(OrderedDict(norm=nn.LayerNorm(module.settings["dimension"])))


# Their parameters have the names of sentence-transformers'.
_LATER: Mapping[str, Callable[[Module], nn.Module]] = {
    "Dense": _dense,
    "LayerNorm": _layer_norm,
    "Normalize": _Normalize,
}


def activation_named(path: str, owner: str) -> nn.Module:
    """Takes the full name of a class, as in torch.nn.modules.activation.Sigmoid."""
    package, _, name = str(path).rpartition(".")
    if not package.startswith("torch.nn") or name not in _ACTIVATIONS:
        raise UserError(f"{owner} has the activation {path!s:.200}; bert-engine has torch's {', '.join(_ACTIVATIONS)}")
    return getattr(nn, name)()


def _load(module: nn.Module, folder: Path) -> None:
    weights = read_weight_file(find_weights(folder, None)[0])
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        raise UserError(f"the weights in {folder} do not fit its config.json: {error}") from None


def split_state(recipe: Recipe, state: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, dict[str, Tensor]]]:
    """Returns the encoder's weights, and those of the later modules by their file."""
    files = {
        f"{module.path}/{WEIGHTS_FILE}": {
            name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)
        }
        for index, module in enumerate(recipe.later)
        if module.kind != "Normalize" and (prefix := f"{_PREFIX}later.{index}.")
    }
    return {name: tensor for name, tensor in state.items() if not name.startswith(_PREFIX)}, files

"""What each parameter of any module is there for, told from the module's structure and the usual names."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

_NORMS = (nn.LayerNorm, nn.RMSNorm)
_BIASES = ("bias", "bias_k", "bias_v")
# The last part of the name of an output matrix, or of its module.
_OUTPUTS = (
    *("classifier", "classifier.out_proj", "decoder", "lm_head", "score", "qa_outputs"),
    *("vocab_projector", "seq_relationship", "next_sentence"),
)
# Other libraries' matrices that stack Q, K and V; and those that may stack a gate, each with the one that follows.
_QKV = ("in_proj_weight", "Wqkv", "qkv", "qkv_proj")
_GATED = {"Wi": "Wo", "gate_up_proj": "down_proj"}


class Role(NamedTuple):
    names: list[str]  # several where it is tied
    decays: bool  # it is neither a bias nor a norm's
    hidden: bool  # a matrix that is neither an embedding nor an output layer, nor tied to one
    blocks: tuple[int, ...]  # the proportions of the matrices that are stacked in its rows
    depth: int | None  # 0 above the layers, 1 in the last, and the most in the embeddings; None without layers


def find_roles(module: nn.Module) -> dict[int, Role]:
    """Returns each parameter's role, by its id."""
    # torch.compile's wrapper is no part of a name that a user would write.
    named = {name.replace("_orig_mod.", ""): p for name, p in module.named_parameters(remove_duplicate=False)}
    names = defaultdict(list)
    for name, parameter in named.items():
        names[id(parameter)].append(name)
    by_stem = {name.removesuffix(".weight"): parameter for name, parameter in named.items()}
    stacks = _find_stacks(module)
    depths = {id(p): len(stack) - at for stack in stacks for at, layer in enumerate(stack) for p in layer.parameters()}
    embeddings, decaying = {id(p) for p in _embeddings(module, set(depths))}, _decaying(module)
    below = embeddings | {id(p) for p in _before(module, stacks)}
    roles, declared = {}, _declared_blocks(module)
    for parameter in module.parameters():
        key = id(parameter)
        stems = [name.removesuffix(".weight") for name in names[key]]
        outputs = [key not in depths and _ends_in(stem, _OUTPUTS) for stem in stems]
        is_matrix = key in decaying and parameter.dim() == 2 and min(parameter.shape) > 1
        hidden = is_matrix and key not in embeddings and not any(outputs)
        outside = 1 + max(map(len, stacks), default=0) if key in below and not all(outputs) else 0
        depth = depths.get(key, outside) if stacks else None
        blocks = (declared.get(key) or (1,) * _blocks(stems[0], by_stem)) if is_matrix else (1,)
        roles[key] = Role(names[key], key in decaying, hidden, blocks, depth)
    return roles


def _decaying(module: nn.Module) -> set[int]:
    """Biases and norms are told by shape first, since names mislead."""
    return {
        id(parameter)
        for owner in module.modules()
        for name, parameter in owner.named_parameters(recurse=False)
        if parameter.dim() > 1 and not isinstance(owner, _NORMS) and name not in _BIASES
    }


def _embeddings(module: nn.Module, in_layers: set[int]) -> Iterator[nn.Parameter]:
    parts: list[tuple[str, Any]] = list(module.named_modules())
    for path, part in parts:
        if hasattr(part, "embedding_parameters"):
            yield from part.embedding_parameters()
        # A whole encoder may be called an embedder.
        is_named = "embed" in path.rpartition(".")[2].lower() and in_layers.isdisjoint(map(id, part.parameters()))
        if is_named or isinstance(part, nn.Embedding | nn.EmbeddingBag):
            yield from part.parameters()
        yield from (p for name, p in part.named_parameters(recurse=False) if "embed" in name.lower())


def _find_stacks(module: nn.Module) -> list[list[nn.Module]]:
    """Returns the largest list of layers, and any others of the same kind, as the two towers of a retriever have."""
    lists: list[list[nn.Module]] = []
    for container in module.modules():
        if isinstance(container, nn.ModuleList):
            lists.append(list(container))
        elif isinstance(container, nn.Sequential):
            kinds = dict.fromkeys(map(_kind, container))
            lists += [[child for child in container if _kind(child) == kind] for kind in kinds]
    lists = [layers for layers in lists if _size(layers)]
    # A list of one is more often a wrapper than a stack, so of those the innermost is taken.
    several = [layers for layers in lists if len(layers) > 1]
    largest = max(several, key=_size, default=None) or max(lists, key=_unwrapped_size, default=None)
    return [layers for layers in several or lists if largest and _kind(layers[0]) == _kind(largest[0])]


def _before(module: nn.Module, stacks: list[list[nn.Module]]) -> Iterator[nn.Parameter]:
    """Yields the parameters that come before the layers in a Sequential. No other container tells the order."""
    firsts = {id(stack[0]) for stack in stacks}
    for container in module.modules():
        if isinstance(container, nn.Sequential):
            starts = [at for at, child in enumerate(container) if not firsts.isdisjoint(map(id, child.modules()))]
            yield from (p for child in list(container)[: min(starts, default=0)] for p in child.parameters())


def _declared_blocks(module: nn.Module) -> dict[int, tuple[int, ...]]:
    layers: list[Any] = [layer for layer in module.modules() if hasattr(layer, "parameter_blocks")]
    return {id(parameter): blocks for layer in layers for parameter, blocks in layer.parameter_blocks()}


def _blocks(stem: str, by_stem: dict[str, nn.Parameter]) -> int:
    rows, last = len(by_stem[stem]), stem.rpartition(".")[2]
    if last in _QKV and rows == 3 * by_stem[stem].shape[1]:
        return 3
    following = by_stem.get(stem.removesuffix(last) + _GATED[last]) if last in _GATED else None
    return 2 if following is not None and rows == 2 * following.shape[-1] else 1


def _ends_in(name: str, endings: tuple[str, ...]) -> bool:
    """PEFT keeps a trained head in a wrapper."""
    return f".{name}".replace(".modules_to_save.default", "").endswith(tuple(f".{ending}" for ending in endings))


def _kind(module: nn.Module) -> str:
    return type(module).__name__


def _size(layers: list[nn.Module]) -> int:
    return sum(parameter.numel() for layer in layers for parameter in layer.parameters())


def _unwrapped_size(layers: list[nn.Module]) -> int:
    return 0 if any(isinstance(part, nn.ModuleList) for part in layers[0].modules()) else _size(layers)

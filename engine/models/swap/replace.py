"""replace_layers and restore_layers."""

from collections.abc import Iterator
from typing import Literal, TypeVar

from torch import nn

from engine.errors import UserError
from engine.models.swap import heads
from engine.models.swap.architectures import SUPPORTED, role_of
from engine.models.swap.heads import Reads
from engine.models.swap.layer import SwappedLayer, fuse
from engine.models.swap.parts import refuse
from engine.models.swap.stack import SwappedStack
from engine.models.swap.subclass import Swapped, class_before_swap

Model = TypeVar("Model", bound=nn.Module)
Around = list[nn.Module]  # the modules that hold one, innermost first


def replace_layers(model: Model, skip_padding: bool | Literal["auto"] = "auto", **options: bool) -> Model:
    """Runs the Hugging Face encoders in `model` on our layers, in place. A refused model is left as it was.

    With `skip_padding`, padded rows are not computed and come out as zeros; "auto" skips them where nothing is known to
    read them. `options` are the layer's five flags and `gradient_checkpointing`.
    """
    _check_is_module(model)
    if not isinstance(skip_padding, bool) and skip_padding != "auto":
        raise UserError(f"skip_padding must be True, False or 'auto'; got {skip_padding!r}")
    _check_architectures(model)
    fused = {layer: fuse(layer, options) for layer in model.modules() if _role(layer) == "layer"}

    for layer, state in fused.items():
        SwappedLayer.adopt(layer, _fused=state)
    places: dict[nn.Module, list[Around]] = {}  # several heads may share an encoder
    for stack, around in _stacks(model, []):
        places.setdefault(stack, []).append(around)
    for stack, arounds in places.items():
        _swap_stack(stack, arounds, skip_padding)
    return model


def restore_layers(model: Model) -> Model:
    """Undoes `replace_layers`, in place."""
    _check_is_module(model)
    for module in model.modules():
        if isinstance(module, Swapped):
            module.restore()
    return model


def _check_is_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module; got {type(model).__name__}")


def _role(module: nn.Module) -> str | None:
    return role_of(class_before_swap(module))


def _check_architectures(model: nn.Module) -> None:
    for module in model.modules():
        ancestors = class_before_swap(module).__mro__
        if any(role_of(kind) == "layer" for kind in ancestors[1:]):
            refuse(f"{type(module).__name__}, a subclass of transformers' layer")
        if _role(module) == "layer" and "forward" in vars(module):
            refuse("a layer with a patched forward, as from a device_map of several devices")
        is_whole = module is model or any(kind.__name__ == "PreTrainedModel" for kind in ancestors)
        if is_whole and not any(_role(inner) == "layer" for inner in module.modules()):
            raise UserError(
                f"replace_layers knows the layers of transformers' {SUPPORTED}; {type(module).__name__} has none"
                + ("" if module is model else ". Pass the part of the model that has them")
            )


def _stacks(module: nn.Module, around: Around) -> Iterator[tuple[nn.Module, Around]]:
    if _role(module) == "stack":
        yield module, around
    for child in module.children():
        yield from _stacks(child, [module, *around])


def _swap_stack(stack: nn.Module, arounds: list[Around], skip_padding: bool | str) -> None:
    if isinstance(stack, SwappedStack):
        stack.restore()
    # In another class than transformers' base model, nothing is known of how the stack is used.
    in_base = [around for around in arounds if around and _role(around[0]) == "Model"]
    hooks = [heads.hook_mask(base) for base in {around[0] for around in in_base}]
    if skip_padding == "auto":
        known = in_base == arounds and all(heads.reads_no_padding(around[1:]) for around in arounds)
        reads = Reads.FIRST_ROW if known else Reads.EVERY_ROW
        owners = {around[1] for around in in_base if len(around) > 1}
        hooks += [heads.hook_labels(head) for head in owners if heads.labels_each_row(head)]
    else:
        reads = Reads.REAL_ROWS if skip_padding else Reads.EVERY_ROW
    SwappedStack.adopt(stack, _reads=reads, _owners_hooks=hooks)

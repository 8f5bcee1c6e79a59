"""replace_layers and restore_layers."""

from collections.abc import Iterator
from typing import Literal, TypeVar

from torch import nn

from bert_engine.models.swap import heads
from bert_engine.models.swap.architectures import SUPPORTED, family_of_class, role_of
from bert_engine.models.swap.disentangled import SwappedDisentangledModel, SwappedDisentangledStack, check_encoder
from bert_engine.models.swap.heads import Reads
from bert_engine.models.swap.layer import SwappedLayer, fuse
from bert_engine.models.swap.refusals import is_sharded, refuse
from bert_engine.models.swap.rotary import SwappedLoopingModel, SwappedRotaryModel
from bert_engine.models.swap.stack import Looping, SwappedStack
from bert_engine.models.swap.subclass import Swapped, class_before_swap
from bert_engine.support.errors import UserError

Model = TypeVar("Model", bound=nn.Module)
Around = list[nn.Module]  # the modules that hold one, innermost first


def replace_layers(model: Model, skip_padding: bool | Literal["auto"] = "auto", **options: bool) -> Model:
    """Runs the Hugging Face encoders in `model` on our layers, in place. A refused model is left as it was.

    With `skip_padding`, padded rows are not computed and come out as zeros; "auto" skips them where nothing is known to
    read them. `options` are the layer's flags, `fp8` and `gradient_checkpointing`.
    """
    _check_is_module(model)
    if not isinstance(skip_padding, bool) and skip_padding != "auto":
        raise UserError(f"skip_padding must be True, False or 'auto'; got {skip_padding!r}")
    _check_architectures(model)
    fused = {layer: fuse(layer, options) for layer in model.modules() if _role(layer) == "layer"}
    places: dict[nn.Module, list[Around]] = {}  # several heads may share an encoder
    rotary = {module for module in model.modules() if _is_rotary_model(module)}
    turning = {layer for layer, state in fused.items() if state.settings.rotary_theta is not None}
    if turning.difference(*(module.modules() for module in rotary)):
        refuse("a rotary layer outside transformers' own encoder class, which alone knows the positions")

    for layer, state in fused.items():
        SwappedLayer.adopt(layer, _fused=state)
    for module in rotary:
        if _role(module) == "Model":
            SwappedRotaryModel.adopt(module)
    for module in model.modules():
        if _is_disentangled_model(module):
            SwappedDisentangledModel.adopt(module)
    for stack, around in _stacks(model, []):
        places.setdefault(stack, []).append(around)
    for stack, arounds in places.items():
        _swap_stack(stack, arounds, skip_padding)
    return model


def restore_layers(model: Model) -> Model:
    """Undoes `replace_layers`, in place."""
    _check_is_module(model)
    swapped = [module for module in model.modules() if isinstance(module, Swapped)]
    if any(map(is_sharded, swapped)):
        raise UserError("restore_layers cannot follow fully_shard; load the full state dict into a new model instead")
    for module in swapped:
        module.restore()
    return model


def _check_is_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module; got {type(model).__name__}")


def _role(module: nn.Module) -> str | None:
    return role_of(class_before_swap(module))


def _is_rotary_model(module: nn.Module) -> bool:
    family = family_of_class(class_before_swap(module))
    return (
        family is not None and family.swap.rotary and _role(module) == ("stack" if family.swap.model_loops else "Model")
    )


def _is_disentangled(module: nn.Module) -> bool:
    family = family_of_class(class_before_swap(module))
    return family is not None and family.swap.disentangled


def _is_disentangled_model(module: nn.Module) -> bool:
    return _role(module) == "Model" and _is_disentangled(module)


def _check_architectures(model: nn.Module) -> None:
    for module in model.modules():
        ancestors = class_before_swap(module).__mro__
        if is_sharded(module) and any(role_of(kind) in ("layer", "stack") for kind in ancestors):
            raise UserError(f"replace_layers must come before fully_shard; {type(module).__name__} is sharded already")
        if any(role_of(kind) == "layer" for kind in ancestors[1:]):
            refuse(f"{type(module).__name__}, a subclass of transformers' layer")
        if (
            _role(module) == "layer" or _is_rotary_model(module) or _is_disentangled_model(module)
        ) and "forward" in vars(module):
            refuse(f"{type(module).__name__} with a patched forward, as from a device_map of several devices")
        if _role(module) == "stack" and _is_disentangled(module):
            check_encoder(module)
        is_whole = module is model or any(kind.__name__ == "PreTrainedModel" for kind in ancestors)
        if is_whole and not any(_role(inner) == "layer" or is_sharded(inner) for inner in module.modules()):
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
    family = family_of_class(class_before_swap(stack))
    assert family is not None
    if isinstance(stack, Looping):
        stack.restore()
    if family.swap.model_loops:
        outside, hooks = arounds, []
    else:
        # In another class than transformers' base model, nothing is known of how the stack is used.
        in_base = [around for around in arounds if around and _role(around[0]) == "Model"]
        outside = [around[1:] for around in in_base]
        sees_mask = family.swap.rotary or family.swap.disentangled
        hooks = [heads.hook_mask(base) for base in {around[0] for around in in_base} if not sees_mask]
    if skip_padding == "auto":
        readers = ([module for module in around if not heads.of_peft(module)] for around in outside)
        known = len(outside) == len(arounds) and all(map(heads.reads_no_padding, readers))
        usual = Reads.REAL_ROWS if family.causal else Reads.FIRST_ROW  # Nobody pools a decoder's first token.
        reads = usual if known else Reads.EVERY_ROW
        if not family.swap.old_interface:
            hooks += [heads.hook_labels(head, caller) for head, caller in _labelled_heads(outside)]
    else:
        reads = Reads.REAL_ROWS if skip_padding else Reads.EVERY_ROW
    inner = SwappedDisentangledStack if family.swap.disentangled else SwappedStack
    (SwappedLoopingModel if family.swap.model_loops else inner).adopt(stack, _reads=reads, _owners_hooks=hooks)


def _labelled_heads(outside: list[Around]) -> set[tuple[nn.Module, nn.Module]]:
    """Each with a module whose calls bring its labels."""
    labelled = [around for around in outside if around and heads.labels_each_row(around[0])]
    return {(around[0], one) for around in labelled for one in around[:2] if one is around[0] or heads.is_tuner(one)}

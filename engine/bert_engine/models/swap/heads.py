"""Which rows of an encoder's output the modules around it read, and the hooks that tell the encoder of each call."""

import enum
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from bert_engine.models.swap.architectures import family_of_class, role_of

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Reads(enum.Enum):
    REAL_ROWS = enum.auto()
    FIRST_ROW = enum.auto()  # besides the real ones; in a batch padded on the left, it is padding
    EVERY_ROW = enum.auto()


# The loss of these covers each row whose label is not -100, padded or not.
_LABEL_EACH_ROW = ("ForMaskedLM", "ForTokenClassification", "ForPreTraining")
_POOL_FIRST_ROW = ("ForSequenceClassification", "ForMultipleChoice", "ForNextSentencePrediction")
_SENTENCE_MODULES = ("Transformer", "Pooling", "Normalize", "Dense", "Dropout", "LayerNorm")


def _of_sentence_transformers(module: nn.Module, names: Sequence[str]) -> bool:
    return type(module).__module__.startswith("sentence_transformers.") and type(module).__name__ in names


def of_peft(module: nn.Module) -> bool:
    """Its wrappers pass a model's arguments and results on as they are."""
    return type(module).__module__.startswith("peft.")


def is_tuner(module: nn.Module) -> bool:
    """The innermost of PEFT's wrappers, which calls the model's forward past its hooks."""
    return type(module).__module__.startswith("peft.tuners.")


def reads_no_padding(around: Sequence[nn.Module]) -> bool:
    """`around` are the modules that hold a base model, innermost first."""
    if not around:
        return True
    head = around[0]
    if _of_sentence_transformers(head, ["Transformer"]):
        return len(around) > 1 and all(_of_sentence_transformers(m, _SENTENCE_MODULES) for m in around[1].children())
    role = role_of(type(head))
    if pools_last_token(head):
        return False
    if type(head).__name__ == "ElectraForPreTraining":  # its loss goes by the mask
        return role is not None
    return (
        role in _POOL_FIRST_ROW and getattr(getattr(head, "sequence_summary", None), "summary_type", "first") == "first"
    )


def pools_last_token(head: nn.Module) -> bool:
    """A decoder's classifier finds its row by the ids, so only a call tells whether that row is padding."""
    family = family_of_class(type(head))
    return family is not None and family.causal and role_of(type(head)) == "ForSequenceClassification"


def labels_each_row(head: nn.Module) -> bool:
    return pools_last_token(head) or (role_of(type(head)) in _LABEL_EACH_ROW and not reads_no_padding([head]))


def position_of(argument: str, kind: Any) -> int:
    """Among the positional arguments of a module's forward."""
    return list(inspect.signature(kind.forward).parameters).index(argument) - 1


def _hook(module: nn.Module, function: Callable[..., Arguments], position: int) -> RemovableHandle:
    return module.register_forward_pre_hook(functools.partial(function, position), with_kwargs=True)


def hook_mask(model: nn.Module) -> RemovableHandle:
    """transformers waits for the GPU to spell out a 2-D mask for each query, but passes a 4-D one on as it is."""
    return _hook(model, _lift_mask, position_of("attention_mask", type(model)))


def _lift_mask(position: int, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    mask = args[position] if position < len(args) else kwargs.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        return args, kwargs
    lifted = mask.bool()[:, None, None]
    if position < len(args):
        return (*args[:position], lifted, *args[position + 1 :]), kwargs
    return args, {**kwargs, "attention_mask": lifted}


def hook_labels(head: nn.Module, caller: nn.Module) -> RemovableHandle:
    """`caller` is the head, or a wrapper that calls its forward directly. Without it the encoder computes every row."""
    if pools_last_token(head):
        return _hook(caller, _pass_pooled_rows, position_of("input_ids", type(head)))
    return _hook(caller, _pass_labels, position_of("labels", type(head)))


def _pass_pooled_rows(position: int, head: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """Marks them as labels would: all other rows are -100."""
    ids, pad = args[position] if position < len(args) else kwargs.get("input_ids"), head.config.pad_token_id
    if ids is None or pad is None:
        return args, kwargs
    places = torch.arange(ids.shape[1], device=ids.device)
    pooled = (places * (ids != pad)).argmax(1, keepdim=True)
    return args, {**kwargs, "rows_read": (Reads.REAL_ROWS, torch.where(places == pooled, 0, -100))}


def _pass_labels(position: int, head: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    labels = args[position] if position < len(args) else kwargs.get("labels")
    return args, {**kwargs, "rows_read": (Reads.FIRST_ROW, labels)}

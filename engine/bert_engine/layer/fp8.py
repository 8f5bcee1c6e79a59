"""Which calls of a layer with `fp8` take FP8 products."""

import functools
import warnings

import torch
from torch import Tensor

from bert_engine.layer.config import TransformerConfig
from bert_engine.native import extension
from bert_engine.support.errors import UserError
from bert_engine.support.torch_private import assume_constant_result

# Tokens times the elements of a layer's matrices. Below this, FP8's further launches cost a GPU more than it saves.
LEAST_WORK = 3 * 2**33


def suits(config: TransformerConfig, x: Tensor, dtype: torch.dtype) -> bool:
    hidden, intermediate = config.hidden_size, config.intermediate_size
    if not _is_possible(str(x.device), dtype, hidden, intermediate, config.attention.widths) or x.numel() == 0:
        return False
    if x.device.type == "cpu" or x.numel() >= hidden * least_tokens(hidden, intermediate):
        return True
    _note_small_call(hidden, intermediate)
    return False


def least_tokens(hidden: int, intermediate: int) -> int:
    return LEAST_WORK // (hidden * (4 * hidden + 2 * intermediate))


def check_device(device: torch.device) -> None:
    if device.type == "cuda" and not extension().uses_hopper(device):
        raise UserError(
            "fp8 needs the Hopper kernels, which run on a GPU of compute capability 9.0 such as an H100 or an H200, "
            f"unless BERT_ENGINE_HOPPER is 0; got {torch.cuda.get_device_name(device)}. Use bf16"
        )


@assume_constant_result
def _is_possible(device: str, dtype: torch.dtype, hidden: int, intermediate: int, qkv: tuple[int, ...]) -> bool:
    check_device(torch.device(device))
    multiple = extension().FP8_MULTIPLE
    if dtype == torch.float32:
        _notice("fp8 has no effect on a layer that computes in fp32; give it dtype bf16, or run it under autocast")
    elif hidden % multiple or intermediate % multiple:
        _notice(
            f"fp8 needs a hidden_size and an intermediate_size that are multiples of {multiple}; "
            f"a layer of {hidden} and {intermediate} runs in half precision"
        )
    elif any(width % multiple for width in qkv):
        _notice(
            f"fp8 needs Q, K and V of widths that are multiples of {multiple}; those of {qkv} run in half precision"
        )
    else:
        if device == "cpu":
            _notice("on the CPU, fp8 rounds as a GPU would, to show its effect; it is slower than bf16")
        return True
    return False


@assume_constant_result
def _note_small_call(hidden: int, intermediate: int) -> None:
    _notice(
        f"fp8 speeds up a layer of this size from {least_tokens(hidden, intermediate):,} tokens a call; "
        "smaller calls run in half precision"
    )


@functools.cache
def _notice(text: str) -> None:
    warnings.warn_explicit(text, UserWarning, "bert-engine", 0)  # No line of the caller's is at fault.

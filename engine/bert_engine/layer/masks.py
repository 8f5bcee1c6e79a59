"""From the masks that users pass to the one form that the kernels take: a 4-D bias on the scores."""

import torch
from torch import Tensor

from bert_engine.layer.checked import CheckedOnce

_lowest = CheckedOnce(lambda mask: mask.min().item() if mask.numel() else 0, steers_results=False)


def _keys_to_keep(mask: Tensor) -> Tensor:
    lowest = _lowest.facts(mask)
    if lowest is not None and not lowest >= 0:
        raise ValueError(
            f"a 2-D mask says which tokens to keep (non-zero), and cannot hold {lowest:g}; "
            "an additive attention_mask must be [batch, 1, 1, seq]"
        )
    return (mask != 0).contiguous()


# A compiled graph cannot look at values, but an op in it can.
_keys_to_keep_op = torch.library.custom_op("bert_engine::keys_to_keep", _keys_to_keep, mutates_args=())
_keys_to_keep_op.register_fake(lambda mask: mask.new_empty(mask.shape, dtype=torch.bool))


def keys_to_keep(mask: Tensor) -> Tensor:
    """A 2-D mask of any type, as bools."""
    if mask.dtype == torch.bool:
        return mask
    return _keys_to_keep_op(mask.detach()) if torch.compiler.is_compiling() else _keys_to_keep(mask)


def score_bias(mask: Tensor, x: Tensor, heads: int) -> Tensor:
    """`mask`, for an input of [batch, seq, hidden], as what is added to the attention scores."""
    if not isinstance(mask, Tensor):
        raise TypeError(f"attention_mask must be a tensor or None; got {type(mask).__name__}")
    batch, seq, _ = x.shape
    whole = (batch, heads, seq, seq)
    if mask.dim() == 2 and mask.shape[0] == batch and mask.shape[1] == seq:
        mask = keys_to_keep(mask)[:, None, None]
    elif mask.dim() != 4 or any(size != 1 and size != full for size, full in zip(mask.shape, whole, strict=True)):
        raise ValueError(
            f"attention_mask must be [batch, seq] = [{batch}, {seq}] or broadcast to {list(whole)}; "
            f"got {list(mask.shape)}"
        )
    if not mask.requires_grad:  # undoing an expand saves memory, and shows that a mask is one for each key
        for dim in range(3):
            if mask.stride(dim) == 0 and mask.shape[dim] > 1:
                mask = mask.narrow(dim, 0, 1)
    if mask.dtype == torch.bool:
        return mask.log()  # 0 and -inf, in one kernel
    if not mask.is_floating_point():
        raise TypeError(f"a 4-D attention_mask must be bool (keep) or floating-point (added); got {mask.dtype}")
    return mask

"""What the fused layer cannot do is refused by name."""

from typing import Any, NoReturn

from torch import nn

from bert_engine.support.errors import UserError
from bert_engine.support.torch_private import forward_hooks, has_other_hooks


def refuse(what: str) -> NoReturn:
    raise UserError(
        f"bert-engine's layers do not support {what}; bert_engine.restore_layers(model) goes back to transformers'"
    )


def class_name(part: object) -> str:
    return f"{type(part).__module__}.{type(part).__name__}"


def check_uncalled(module: nn.Module, path: str) -> None:
    """The fused layer stands in for `module` and never calls it, so nothing may wait for that call."""
    # The hooks with which transformers records attentions stay for good once hidden states have been asked for.
    hooks = forward_hooks(module)
    watched = hooks and any(getattr(hook, "__name__", "") != "output_capturing_hook" for hook in hooks.values())
    if watched or has_other_hooks(module) or "forward" in module.__dict__:
        if is_sharded(module):
            refuse(f"fully_shard on a part of a layer, at {path} (shard whole layers)")
        peft = " (as PEFT's adapter_names sets)" if type(module).__module__.startswith("peft.") else ""
        refuse(f"a hook{peft} or a patched forward inside a layer, at {path}")


def is_sharded(module: nn.Module) -> bool:
    return any(kind.__name__ == "FSDPModule" for kind in type(module).__mro__)


def check_attentions(config: Any, output_attentions: bool | None) -> None:
    if getattr(config, "output_attentions", False) if output_attentions is None else output_attentions:
        refuse("output_attentions, since no kernel keeps the attention probabilities")


def check_implementation(config: Any) -> None:
    """The others have masks of their own, or find the sequences of a batch in its position_ids."""
    if (name := getattr(config, "_attn_implementation", None)) not in (None, "sdpa", "eager"):
        refuse(f"the masks of attn_implementation={name!r} (use 'sdpa' or 'eager')")

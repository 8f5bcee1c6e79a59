"""Where one of transformers' layers keeps its parts."""

import dataclasses
import functools


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    """Paths of modules, from the layer. None stands for a part that the layer lacks."""

    attention: str
    qkv: tuple[str, ...]  # one module, or one each
    attention_output: str
    attention_norm: str  # between attention and feed-forward
    intermediate: tuple[str, ...]  # one module, or the gate's and the other half's
    output: str
    outer_norm: str
    activation: str | None  # None where it is a function: the exact GELU
    gated: bool = False
    pre_layer_norm: bool = False

    attention_dropout: str | None = None  # None where the attention module holds the rate as a number
    attention_output_dropout: str | None = None
    activation_dropout: str | None = None
    output_dropout: str | None = None

    # Attributes of the attention module.
    head_size: str = "attention_head_size"
    attention_rate: str = "attention_dropout"
    scales_queries: bool = False  # by itself, so that its `scaling` is 1

    @functools.cached_property
    def linears(self) -> dict[str, str]:
        """The path of each, by its name as the target of an adapter."""
        first = ("qkv",) if len(self.qkv) == 1 else ("query", "key", "value")
        third = ("intermediate",) if len(self.intermediate) == 1 else ("gate", "up")
        paths = (*self.qkv, self.attention_output, *self.intermediate, self.output)
        return dict(zip((*first, "attention_output", *third, "output"), paths, strict=True))

    @functools.cached_property
    def targets(self) -> dict[str, str]:
        return {path: target for target, path in self.linears.items()}

    @functools.cached_property
    def parameters(self) -> dict[str, tuple[tuple[str, str], ...]]:
        """For each parameter of `TransformerLayer`, in its order: the path and name of each of its pieces."""
        modules = {
            "attn_qkv": self.qkv,
            "attn_o": (self.attention_output,),
            "attn_n": (self.attention_norm,),
            "inter_": self.intermediate,
            "output_": (self.output,),
            "norm_": (self.outer_norm,),
        }
        return {
            stem + name[0]: tuple((path, name) for path in paths)
            for stem, paths in modules.items()
            for name in ("weight", "bias")
        }

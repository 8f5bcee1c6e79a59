"""Where one of transformers' layers keeps its parts."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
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
    qk_norm: tuple[str, ...] = ()  # the norms of Q's heads and of K's
    gated: bool = False
    pre_layer_norm: bool = False

    attention_dropout: str | None = None  # None where the attention module holds the rate as a number
    attention_output_dropout: str | None = None
    activation_dropout: str | None = None
    output_dropout: str | None = None
    position_dropout: str | None = None  # of the relative table

    # Attributes of the attention module.
    head_size: str = "attention_head_size"
    attention_rate: str = "attention_dropout"
    scales_queries: bool = False  # by itself, so that its `scaling` is 1

    # These follow from the rest. The path of each linear module by its name as an adapter's target, and the inverse:
    linears: dict[str, str] = field(default_factory=dict, init=False, compare=False)
    targets: dict[str, str] = field(default_factory=dict, init=False, compare=False)
    # For each parameter of `TransformerLayer`, in its order: the path and name of each of its pieces.
    parameters: dict[str, tuple[tuple[str, str], ...]] = field(default_factory=dict, init=False, compare=False)

    def __post_init__(self) -> None:
        first = ("qkv",) if len(self.qkv) == 1 else ("query", "key", "value")
        third = ("intermediate",) if len(self.intermediate) == 1 else ("gate", "up")
        linears = (*self.qkv, self.attention_output, *self.intermediate, self.output)
        self.linears.update(zip((*first, "attention_output", *third, "output"), linears, strict=True))
        self.targets.update({path: target for target, path in self.linears.items()})
        modules = {
            "attn_qkv": self.qkv,
            "attn_o": (self.attention_output,),
            "attn_n": (self.attention_norm,),
            "inter_": self.intermediate,
            "output_": (self.output,),
            "norm_": (self.outer_norm,),
        }
        for stem, paths in modules.items():
            for name in ("weight", "bias"):
                self.parameters[stem + name[0]] = tuple((path, name) for path in paths)
        if self.qk_norm:
            self.parameters["qk_nw"] = tuple((path, "weight") for path in self.qk_norm)

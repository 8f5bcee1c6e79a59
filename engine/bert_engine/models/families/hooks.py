"""How the swap finds its way in transformers' modules of one family. The defaults are BERT's."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class SwapHooks:
    # The classes of the layer and of the module that loops over the layers, without `Names.classes` at their start.
    layer_class: str = "Layer"
    stack_class: str | None = "Encoder"
    score_bias: str | None = None  # the third argument of a layer, where that is added to the attention scores
    rotary: bool = False
    disentangled: bool = False
    # Its layers return tuples, its stack collects the hidden states by itself, and keywords do not reach either.
    old_interface: bool = False

    @property
    def model_loops(self) -> bool:
        """Whether the bare encoder loops over its layers by itself."""
        return self.stack_class == "Model"

    def rotation(self, attention: Any) -> tuple[float | None, int | None]:
        """Returns the theta and the window of one of transformers' attention modules."""
        return None, None

    def relative_positions(self, attention: Any) -> tuple[int | None, int | None]:
        """Returns the `max_relative_positions` and the `position_buckets` of such a module."""
        return None, None

    def frequencies(self, model: Any) -> Tensor | None:
        """Returns those of the rotation, where a bare encoder stores its own."""
        return None

    def running_layers(self, model: Any) -> list[Any]:
        """Returns those that a bare encoder loops over."""
        return list(model.layers)

    def idle_mask(self, placeholder: Tensor) -> Any:
        """Returns the mask to give a bare encoder that loops, so that it builds none of its own."""
        return placeholder

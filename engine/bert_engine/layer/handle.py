"""Python's hold on a layer in the C++ registry."""

import dataclasses
import functools
import json
import weakref
from typing import Any

from bert_engine.layer.config import OPTIONS, TransformerConfig, native_fields, require
from bert_engine.layer.parameters import parameter_layout
from bert_engine.native import extension
from bert_engine.support.errors import UserError

_RATES = ("attn_dropout_ratio", "attention_output_dropout", "activation_dropout", "hidden_dropout_ratio")


@dataclasses.dataclass(eq=False)
class LayerHandle:
    """Its layer lives as long as it does, or a backward is pending. It never changes."""

    config: TransformerConfig
    attention_output_dropout: float | None = None  # where it is not the config's hidden_dropout_ratio
    gradient_checkpointing: bool = False
    dropout_seed: int = 0
    activation_dropout: float = 0.0  # between the activation and the last projection

    def __post_init__(self) -> None:
        fields = native_fields(self.config)
        for name in ("attention_output_dropout", "activation_dropout"):
            if (rate := getattr(self, name)) is not None:
                require(name, rate, 0 <= rate < 1, "at least 0 and below 1")
                fields[name] = float(rate)
        self.has_dropout = any(fields[rate] for rate in _RATES)
        self.layout = parameter_layout(self.config)
        self.names = tuple(parameter.name for parameter in self.layout)
        # What a compiled graph is given. An id would make each layer of a stack compile anew.
        self.text = json.dumps(fields)
        self.id: int = extension().create_layer(fields, True)
        weakref.finalize(self, extension().destroy_layer, self.id).atexit = False

    def with_options(self, **options: bool) -> "LayerHandle":
        """A handle like this one, but for the given flags: those of `OPTIONS`, `fp8` and `gradient_checkpointing`."""
        checkpointing = options.pop("gradient_checkpointing", self.gradient_checkpointing)
        if not isinstance(checkpointing, bool):
            raise UserError(f"gradient_checkpointing must be True or False; got {checkpointing!r}")
        if unknown := sorted(set(options) - {*OPTIONS, "fp8"}):
            raise TypeError(
                f"unknown option {unknown[0]}; there are {', '.join(OPTIONS)}, fp8 and gradient_checkpointing"
            )
        config = dataclasses.replace(self.config, **options)  # type: ignore[arg-type]
        if config == self.config and checkpointing == self.gradient_checkpointing:
            return self
        return dataclasses.replace(self, config=config, gradient_checkpointing=checkpointing)

    def __reduce__(self) -> tuple[Any, ...]:
        return LayerHandle, tuple(getattr(self, field.name) for field in dataclasses.fields(self))


@functools.cache
def shared_layer(text: str) -> int:
    """The id of the one layer that serves all compiled graphs with this config."""
    return extension().create_layer(json.loads(text), False)


def live_layers() -> list[int]:
    """The ids of the layers in the C++ registry."""
    return extension().live_layers()

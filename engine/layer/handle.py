"""Python's hold on a layer in the C++ registry."""

import dataclasses
import functools
import json
import weakref
from typing import Any

from engine.layer.config import OPTIONS, TransformerConfig
from engine.native import extension


class LayerHandle:
    """Its layer lives as long as it does: a module holds it, and so does each pending backward. It never changes."""

    def __init__(
        self, config: TransformerConfig, drops_attention_output: bool = True, gradient_checkpointing: bool = False
    ) -> None:
        self.config = config
        self.drops_attention_output = drops_attention_output  # DistilBERT does not
        self.gradient_checkpointing = gradient_checkpointing
        self.has_dropout = config.attn_dropout_ratio > 0 or config.hidden_dropout_ratio > 0
        fields = dataclasses.asdict(config)
        fields["attention_output_dropout"] = config.hidden_dropout_ratio if drops_attention_output else 0.0
        fields["expected_tokens"] = (config.batch_size or 0) * (config.max_seq_length or 0)
        # What a compiled graph is given. An id would make each layer of a stack compile anew.
        self.text = json.dumps({key: value for key, value in fields.items() if key != "initializer_range"})
        self.id: int = extension().create_layer(fields, True)
        weakref.finalize(self, extension().destroy_layer, self.id).atexit = False

    def with_options(self, **options: bool) -> "LayerHandle":
        """A handle like this one, but for the given flags: those of `OPTIONS`, and `gradient_checkpointing`."""
        checkpointing = options.pop("gradient_checkpointing", self.gradient_checkpointing)
        if unknown := sorted(set(options) - set(OPTIONS)):
            raise TypeError(f"unknown option {unknown[0]}; there are {', '.join(OPTIONS)} and gradient_checkpointing")
        config = dataclasses.replace(self.config, **options)  # type: ignore[arg-type]
        if config == self.config and checkpointing == self.gradient_checkpointing:
            return self
        return LayerHandle(config, self.drops_attention_output, checkpointing)

    def __reduce__(self) -> tuple[Any, ...]:
        return LayerHandle, (self.config, self.drops_attention_output, self.gradient_checkpointing)


@functools.cache
def shared_layer(text: str) -> int:
    """The id of the one layer that serves all compiled graphs with this config."""
    return extension().create_layer(json.loads(text), False)


def live_layers() -> list[int]:
    """The ids of the layers in the C++ registry."""
    return extension().live_layers()

"""The schema of a run, to which each task adds. docs/configuration.md describes each key."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import Field, model_validator

from engine.data.config import DataConfig, Folder
from engine.errors import UserError
from engine.runtime.config import EngineConfig
from engine.validation import Settings, validate

# Keys of `engine.initialize` that a run works out for itself, and from what.
DERIVED_KEYS = {
    "engine.accumulation_steps": "train.batch_size and train.micro_batch_size",
    "engine.schedule.total_steps": "train.steps",
}

ActivationName = Literal[
    "gelu", "gelu_tanh", "relu", "leaky_relu", "squared_relu", "star_relu", "smelu", "silu", "glu", "geglu", "swiglu"
]


class TaskConfig(Settings):
    name: str


class ModelConfig(Settings):
    """With `init_from`, the keys outside `model_fields_set` come from that model rather than from these defaults."""

    hidden_size: int = Field(default=768, gt=0)
    heads: int = Field(default=12, gt=0)
    intermediate_size: int | None = Field(default=None, gt=0)
    num_hidden_layers: int = Field(default=12, gt=0)
    max_position_embeddings: int = Field(default=512, gt=0)
    activation: ActivationName = "gelu"
    pre_layer_norm: bool = False
    layer_norm_eps: float = Field(default=1e-12, gt=0)
    initializer_range: float = Field(default=0.02, gt=0)
    attn_dropout_ratio: float = Field(default=0.1, ge=0, lt=1)
    hidden_dropout_ratio: float = Field(default=0.1, ge=0, lt=1)
    position_init: Literal["sinusoidal", "normal"] = "sinusoidal"
    next_sentence: bool = False
    init_from: str | None = Field(default=None, min_length=1)

    @model_validator(mode="after")
    def _heads_divide_hidden_size(self) -> "ModelConfig":
        if self.init_from is None and self.hidden_size % self.heads:
            raise ValueError(f"model.heads ({self.heads}) must divide model.hidden_size ({self.hidden_size})")
        return self


class TrainConfig(Settings):
    """Exactly one of `steps` and `epochs` is None."""

    steps: int | None = Field(default=10_000, gt=0)
    epochs: float | None = Field(default=None, gt=0)
    batch_size: int = Field(default=256, gt=0)
    micro_batch_size: int = Field(default=32, gt=0)
    cuda_graph: Literal["auto"] | bool = "auto"
    log_every: int = Field(default=10, gt=0)
    valid_every: int = Field(default=500, gt=0)
    checkpoint_every: int = Field(default=500, gt=0)
    keep_checkpoints: int = Field(default=3, gt=0)

    @model_validator(mode="before")
    @classmethod
    def _epochs_replace_the_default_steps(cls, values: Any) -> Any:
        if isinstance(values, Mapping) and values.get("epochs") is not None:
            return {"steps": None, **values}
        return values

    @model_validator(mode="after")
    def _has_one_length(self) -> "TrainConfig":
        if (self.steps is None) == (self.epochs is None):
            given = "neither" if self.steps is None else "both"
            raise ValueError(f"train.steps or train.epochs must be given, and only one of them; got {given}")
        return self


class RunConfig(Settings):
    task: TaskConfig = TaskConfig(name="masked_lm")
    model: ModelConfig = ModelConfig()
    data: DataConfig
    engine: EngineConfig = EngineConfig.model_validate({})
    train: TrainConfig = TrainConfig()
    output: Folder = Path("runs/bert")

    @model_validator(mode="after")
    def _sections_agree(self) -> "RunConfig":
        model, length = self.model, self.data.seq_length
        if model.init_from is None and length > model.max_position_embeddings:
            raise ValueError(
                f"data.seq_length ({length}) must be at most "
                f"model.max_position_embeddings ({model.max_position_embeddings})"
            )
        given = _flatten(self.model_dump(exclude_unset=True, exclude_none=True))
        for key, origin in DERIVED_KEYS.items():
            if key in given:
                raise ValueError(f"{key} cannot be set in a run: it follows from {origin}")
        return self

    @property
    def total_steps(self) -> int:
        """`train.steps`, once the run has worked it out from any `train.epochs`."""
        assert self.train.steps is not None
        return self.train.steps

    def flat(self) -> dict[str, Any]:
        """Every value as plain JSON data, by dotted key."""
        return {key: value for key, value in _flatten(self.model_dump(mode="json")).items() if key not in DERIVED_KEYS}

    def updated(self: "C", changes: Mapping[str, Any]) -> "C":
        """A validated copy with other values for some dotted keys."""
        values = self.model_dump(exclude_unset=True)
        for key, value in changes.items():
            set_key(values, key, value)
        return validate(type(self), values)


C = TypeVar("C", bound=RunConfig)


def set_key(values: dict[str, Any], key: str, value: Any) -> None:
    """Sets a dotted key in nested mappings. A mapping is merged into the section that is there."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            set_key(values, f"{key}.{name}", item)
        return
    *sections, name = key.split(".")
    for depth, section in enumerate(sections, 1):
        if values.get(section) is None:
            values[section] = {}
        values = values[section]
        if not isinstance(values, dict):
            raise UserError(f"cannot set {key}: {'.'.join(sections[:depth])} has a value, not keys of its own")
    values[name] = value


def _flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= _flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat

"""The schema of a run, to which each task adds. docs/configuration.md describes each key."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, field_validator, model_validator

from bert_engine.data.config import DataConfig, Folder
from bert_engine.runtime.config import EngineConfig
from bert_engine.support.errors import UserError
from bert_engine.support.validation import Settings, validate

# Keys of `bert_engine.initialize` that a run works out for itself, and from what.
DERIVED_KEYS = {
    "engine.accumulation_steps": "train.batch_size and train.micro_batch_size",
    "engine.schedule.total_steps": "train.steps",
}

DROPOUT_KEYS = ("attn_dropout_ratio", "hidden_dropout_ratio")
ROTARY_KEYS = ("window", "global_every", "rotary_theta", "local_rotary_theta")
_SOURCES = ("data.train", "data.valid")  # A table in memory may be a mapping, as a DatasetDict is.

Interval = Annotated[int, Field(gt=0)] | Literal["epoch"]
ActivationName = Literal[
    "gelu", "gelu_tanh", "relu", "leaky_relu", "squared_relu", "star_relu", "smelu", "silu", "glu", "geglu", "swiglu"
]


class TaskConfig(Settings):
    name: str

    @property
    def has_keys_by_entry(self) -> bool:
        """Whether each entry of `data.train` is read in its own way, so that a file may serve several."""
        return False


class LoraConfig(Settings):
    rank: int = Field(default=16, gt=0)
    alpha: float = Field(default=32, gt=0)
    dropout: float = Field(default=0, ge=0, lt=1)


class ModelConfig(Settings):
    """The defaults are BERT's. A run takes the keys that were not given from `init_from`, or else from the family."""

    family: Literal["bert", "modernbert"] = "bert"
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
    window: int | None = Field(default=None, gt=0)
    global_every: int | None = Field(default=None, gt=0)
    rotary_theta: float | None = Field(default=None, gt=0)
    local_rotary_theta: float | None = Field(default=None, gt=0)
    init_from: str | None = Field(default=None, min_length=1)
    keep_layers: int | tuple[int, ...] | None = None
    lora: LoraConfig | None = None

    @model_validator(mode="after")
    def _describes_a_new_model(self) -> "ModelConfig":
        if self.keep_layers is not None and (self.init_from is None or self.lora):
            raise ValueError("model.keep_layers needs model.init_from, and no model.lora, whose adapter would not fit")
        if self.init_from is not None:
            return self
        if self.hidden_size % self.heads:
            raise ValueError(f"model.heads ({self.heads}) must divide model.hidden_size ({self.hidden_size})")
        if self.lora:
            raise ValueError("model.lora needs model.init_from: it freezes the weights, and new ones know nothing")
        for key in ROTARY_KEYS if self.family == "bert" else ():
            if getattr(self, key) is not None:
                raise ValueError(f"model.{key} needs model.family modernbert; the family is bert")
        return self


class TrainConfig(Settings):
    """Exactly one of `steps` and `epochs` is None."""

    steps: int | None = Field(default=10_000, gt=0)
    epochs: float | None = Field(default=None, gt=0)
    batch_size: int = Field(default=256, gt=0)
    batch_size_per_device: int | None = Field(default=None, gt=0)  # A run turns it into `batch_size`.
    micro_batch_size: int = Field(default=32, gt=0)
    cuda_graph: Literal["auto"] | bool = "auto"
    log_every: int = Field(default=10, gt=0)
    valid_every: Interval = 500
    checkpoint_every: Interval = 500
    keep_checkpoints: int = Field(default=3, gt=0)
    keep_best: bool = True
    best_metric: str | None = Field(default=None, min_length=1)
    patience: int | None = Field(default=None, gt=0)
    report_to: tuple[Literal["wandb", "mlflow"], ...] = ()

    @field_validator("report_to", mode="before")
    @classmethod
    def _one_or_several(cls, names: Any) -> Any:
        if isinstance(names, str):
            names = [name.strip().lower() for name in names.split(",")]
        return () if names is None else names

    @field_validator("best_metric")
    @classmethod
    def _as_evaluate_names_it(cls, name: str | None) -> str | None:
        return name and name.lower().removeprefix("valid_")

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
        if not self.keep_best and (key := "best_metric" if self.best_metric else self.patience and "patience"):
            raise ValueError(f"train.{key} has no effect with train.keep_best=false; leave one of them out")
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
        is_known = model.family == "bert" or "max_position_embeddings" in model.model_fields_set
        if model.init_from is None and is_known and length > model.max_position_embeddings:
            raise ValueError(
                f"data.seq_length ({length}) must be at most "
                f"model.max_position_embeddings ({model.max_position_embeddings})"
            )
        if self.train.patience and self.task.name == "masked_lm" and not self.train.best_metric:
            raise ValueError("train.patience needs a metric to go by; in pretraining, set train.best_metric=loss")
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

    def idle_keys(self) -> dict[str, str]:
        """Returns the keys of the model and the Engine that can have no effect, each with the words that say why."""
        model, optimizer, schedule = self.model, self.engine.optimizer, self.engine.schedule
        rules, of_schedule = {optimizer.name, *(group.name for group in optimizer.groups)}, f"with {schedule.name}"
        reasons = {
            "model.position_init": model.init_from and "with model.init_from",
            "engine.optimizer.momentum": "muon" not in rules and f"with {optimizer.name}, which has betas",
            "engine.schedule.decay_ratio": schedule.name != "wsd" and of_schedule,
            "engine.schedule.final_ratio": schedule.name == "constant" and of_schedule,
            "engine.schedule.warmup_ratio": schedule.warmup_steps is not None and "beside warmup_steps",
            "train.batch_size": self.train.batch_size_per_device and "beside train.batch_size_per_device",
        }
        return {key: why for key, why in reasons.items() if why}

    def flat(self) -> dict[str, Any]:
        """Every value as plain JSON data, by dotted key."""
        return {key: value for key, value in _flatten(self.model_dump(mode="json")).items() if key not in DERIVED_KEYS}

    def flat_defaults(self) -> dict[str, Any]:
        """The same with the default of every key that has one."""
        flat = _flatten(_with_defaults(self).model_dump(mode="json"))
        return {key: value for key, value in flat.items() if key not in DERIVED_KEYS}

    def updated(self: "C", changes: Mapping[str, Any]) -> "C":
        """A validated copy with other values for some dotted keys."""
        values = self.model_dump(exclude_unset=True)
        for key, value in changes.items():
            set_key(values, key, value)
        return validate(type(self), values)


C = TypeVar("C", bound=RunConfig)


def set_key(values: dict[str, Any], key: str, value: Any) -> None:
    """Sets a dotted key in nested mappings. A mapping is merged into the section that is there."""
    if isinstance(value, Mapping) and value and key not in _SOURCES:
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
    if isinstance(value, Mapping) and not value:
        value = values.get(name) or {}
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    values[name] = _as_list(key, value) if hasattr(type(value), "tolist") else value


def _as_list(key: str, array: Any) -> Any:
    """Converts numpy's arrays and numbers, and their like. A Series' index, as of `value_counts`, would be lost."""
    if hasattr(array, "keys") and list(array.keys()) != list(range(len(array))):
        raise UserError(f"{key} goes by position, and not by this Series' index; give a list in the right order")
    return array.tolist()


def _with_defaults(settings: Settings) -> Settings:
    schema = type(settings)
    required = [name for name, field in schema.model_fields.items() if field.is_required()]
    sections = {name: value for name in required if isinstance(value := getattr(settings, name), Settings)}
    return schema.model_construct(None, **{name: _with_defaults(section) for name, section in sections.items()})


def _flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= _flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat

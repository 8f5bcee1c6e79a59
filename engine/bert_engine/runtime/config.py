"""What `bert_engine.initialize` takes, which is also the `engine` section of a run's config."""

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from bert_engine.support.errors import UserError
from bert_engine.support.validation import Settings, validate
from bert_engine.support.yaml_mapping import read_mapping

LAYER_OPTIONS = (
    "gradient_checkpointing",
    "gelu_checkpoint",
    "normalize_invertible",
    "attn_dropout_checkpoint",
    "stochastic_mode",
    "test_gemm",
)

_Beta = Annotated[float, Field(ge=0, lt=1)]
_Positive = Annotated[float, Field(gt=0)]
_Ratio = Annotated[float, Field(ge=0, le=1)]
_RuleName = Literal["adamw", "lamb", "muon"]


class GroupConfig(Settings):
    """What is null here is the optimizer's."""

    match: str  # a glob on the names of parameters
    name: _RuleName | None = None
    lr: float | None = Field(default=None, ge=0)
    lr_factor: float = Field(default=1, ge=0)  # for a rate that follows the optimizer's
    weight_decay: float | None = Field(default=None, ge=0)


class OptimizerConfig(Settings):
    name: _RuleName = "adamw"
    lr: float = Field(default=6e-4, ge=0)
    betas: tuple[_Beta, _Beta] = (0.9, 0.98)
    eps: _Positive = 1e-6
    weight_decay: float = Field(default=0.01, ge=0)
    bias_correction: bool = True
    momentum: _Beta = 0.95  # Muon's
    layer_decay: float = Field(default=1.0, gt=0, le=1)
    groups: tuple[GroupConfig, ...] = ()
    trust_ratio: tuple[Annotated[float, Field(ge=0)], _Positive] | None = None  # LAMB's is clamped to this range

    @field_validator("trust_ratio")
    @classmethod
    def _is_a_range_for_lamb(cls, bounds: tuple[float, float] | None, info: ValidationInfo) -> object:
        rules = [info.data.get("name", "lamb"), *(group.name for group in info.data.get("groups", ()))]
        if bounds and "lamb" not in rules:
            raise ValueError(f"only lamb has a trust ratio; the optimizer is {rules[0]}")
        if bounds and bounds[0] > bounds[1]:
            raise ValueError(f"must be [lowest, highest]; got {list(bounds)}")
        return bounds


class ScheduleConfig(Settings):
    name: Literal["linear", "cosine", "constant", "wsd"] = "linear"
    warmup_ratio: _Ratio = 0.1
    warmup_steps: int | None = Field(default=None, ge=0)  # in place of the ratio
    decay_ratio: _Ratio = 0.2  # wsd's
    final_ratio: _Ratio = 0.0
    total_steps: int | None = Field(default=None, gt=0)

    def factor(self, step: int) -> float:
        """Returns the share of the peak rate that `step`, counted from 0, uses."""
        if step < (warmup := self._warmup()):
            return (step + 1) / warmup
        if self.total_steps is None or self.name == "constant" or step < (start := self.decay_start()):
            return 1.0
        left = max(0, self.total_steps - step) / max(1, self.total_steps - start)
        height = (1 - math.cos(math.pi * left)) / 2 if self.name == "cosine" else left
        return self.final_ratio + (1 - self.final_ratio) * height

    def decay_start(self) -> int:
        """Returns the number of steps before the decay."""
        total = self.total_steps or 0
        return max(self._warmup(), total - round(self.decay_ratio * total) if self.name == "wsd" else 0)

    def _warmup(self) -> int:
        return round(self.warmup_ratio * (self.total_steps or 0)) if self.warmup_steps is None else self.warmup_steps


class DeviceConfig(Settings):
    device: str = "auto"
    precision: Literal["auto", "fp32", "fp16", "bf16", "fp8"] = "auto"

    @field_validator("device", mode="before")
    @classmethod
    def _names_a_device(cls, device: object) -> str:
        name = str(device).lower()  # It may be a torch.device.
        if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d?))?", name):
            raise ValueError(f"must be auto, cpu, cuda or cuda:N; got {device!r}")
        return name


class EngineConfig(DeviceConfig):
    seed: int = Field(default=0, ge=0, lt=2**64)
    optimizer: OptimizerConfig = OptimizerConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    accumulation_steps: int = Field(default=1, gt=0)
    gradient_clipping: float | None = Field(default=1.0, ge=0)  # null or 0: none
    shard: Literal["auto"] | bool = "auto"  # the optimizer's state and work, over the processes
    peer_timeout: float = Field(default=1800, gt=0, le=3e7)  # seconds
    # Null leaves each layer as it is.
    gradient_checkpointing: bool | None = None
    gelu_checkpoint: bool | None = None
    normalize_invertible: bool | None = None
    attn_dropout_checkpoint: bool | None = None
    stochastic_mode: bool | None = None
    test_gemm: bool | None = None

    def rate(self, step: int) -> float:
        """Returns the learning rate of `step`, counted from 0."""
        return self.optimizer.lr * self.schedule.factor(step)

    def layer_options(self) -> dict[str, bool]:
        """Returns the options that are given for every layer."""
        return {name: getattr(self, name) for name in LAYER_OPTIONS if getattr(self, name) is not None}


ConfigSource = EngineConfig | Mapping[str, Any] | str | os.PathLike[str] | None


def read_config(given: ConfigSource) -> EngineConfig:
    """Reads the config from a mapping, or from the path of a YAML or JSON file."""
    source = "bert_engine.initialize"
    if isinstance(given, str | os.PathLike):
        source, given = str(given), read_mapping(Path(given))
    config = validate(EngineConfig, {} if given is None else given, source)
    schedule, asked = config.schedule, config.schedule.model_fields_set
    decays = schedule.name != "constant" and ("name" in asked or schedule.final_ratio > 0)
    warms_up = "warmup_ratio" in asked and schedule.warmup_ratio > 0 and schedule.warmup_steps is None
    if (decays or warms_up) and schedule.total_steps is None:
        raise UserError(f"{source}: a schedule that warms up or decays needs schedule.total_steps; got none")
    return config

"""What the schemas of the fine-tuning tasks have in common."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from bert_engine.config.run import RunConfig


def _as_names(value: Any) -> list[str]:
    """YAML reads the 1 of [1, 2] as a number."""
    given = value if isinstance(value, list | tuple) else [value]
    names = [str(name).lower() if isinstance(name, bool) else str(name).strip() for name in given]
    is_nested = any(name is None or (isinstance(name, Iterable) and not isinstance(name, str)) for name in given)
    if not all(names) or len(set(names)) < len(names) or is_nested:
        raise ValueError(f"must be a list of different names; got {value!r:.80}")
    return names


Names = Annotated[tuple[str, ...], BeforeValidator(_as_names)]
ClassWeights = Literal["balanced"] | tuple[Annotated[float, Field(gt=0)], ...] | None

_PRETRAINING_KEYS = {"data": ("weights", "whole_word_mask"), "model": ("next_sentence",)}
_DEFAULTS = {"engine": {"optimizer": {"lr": 5e-5}}, "train": {"batch_size": 32, "valid_every": "epoch"}}


def _under(values: Any, *defaults: Mapping[str, Any]) -> Any:
    """`values`, with `defaults` for the keys that it lacks."""
    if values is not None and not isinstance(values, Mapping):
        return values
    merged = dict(values or {})
    for key, default in (item for some in defaults for item in some.items()):
        merged[key] = _under(merged.get(key), default) if isinstance(default, Mapping) else merged.get(key, default)
    return merged


class FineTuningConfig(RunConfig):
    shared_keys: ClassVar[tuple[str, ...]] = ()  # those of pretraining's that the task takes too

    @model_validator(mode="before")
    @classmethod
    def _has_defaults_of_its_own(cls, values: Any) -> Any:
        """Those of pretraining would run for 10,000 steps at a rate that ruins a trained model."""
        if not isinstance(values, Mapping):
            return values
        train = values.get("train")
        in_steps = isinstance(train, Mapping) and train.get("steps") is not None
        return _under(values, {"train": {} if in_steps else {"epochs": 3}}, _DEFAULTS)

    @model_validator(mode="after")
    def _asks_for_no_pretraining(self) -> "FineTuningConfig":
        for section, keys in _PRETRAINING_KEYS.items():
            for key in keys:
                if getattr(getattr(self, section), key) and key not in self.shared_keys:
                    raise ValueError(f"{section}.{key} is for pretraining; leave it out of task {self.task.name}")
        if isinstance(self.data.label_column, tuple) and self.task.name != "classify":
            raise ValueError(f"data.label_column must be one column in the task {self.task.name}; got a list")
        return self

"""A regression's head works in standard units, and `model/` has their scale folded into it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bert_engine.models.families import family_of
from bert_engine.models.huggingface.folders import read_json
from bert_engine.models.huggingface.pretrained import Pretrained
from bert_engine.support.errors import Report, UserError

_FILE, _VERSION = "target_scale.json", 1
_WEIGHT, _BIAS = "classifier.weight", "classifier.bias"
_OTHER_UNITS = 2  # the squared error, in standard units, of unrelated numbers with the labels' own mean and spread


def has_bias(source: Path | None) -> bool:
    """Returns whether a classifier of the family of the model in `source` has one. Qwen3's has none."""
    config = Pretrained.find(source).config.with_head("classify", ["score"]) if source else None
    return config is None or family_of(config).head(config).output_bias


class Scale(NamedTuple):
    """A number in the user's units is `mean + std * output`."""

    mean: float = 0.0
    std: float = 1.0

    @classmethod
    def of(cls, targets: np.ndarray, centred: bool = True) -> "Scale":
        """Only a head with a bias can take in a mean."""
        mean = float(targets.mean(dtype=np.float64)) if centred else 0.0
        return cls(mean, float(np.sqrt(np.square(targets.astype(np.float64) - mean).mean())) or 1.0)

    @classmethod
    def read(cls, folder: Path | None) -> "Scale":
        if folder is None or not (folder / _FILE).is_file():
            return cls()
        stored = read_json(folder / _FILE)
        numbers = [stored.get(name) for name in cls._fields] if isinstance(stored, dict) else [None]
        if not all(isinstance(one, float) for one in numbers) or stored.get("version") != _VERSION or not stored["std"]:
            raise UserError(f"{folder / _FILE} must be in format {_VERSION}; if a later bert-engine wrote it, upgrade")
        return cls(stored["mean"], stored["std"])

    def write(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps({"version": _VERSION, **self._asdict()}, indent=2) + "\n")

    def folded(self, state: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Returns a state dict whose head gives the user's units."""
        if self == Scale():
            return state
        bias = {_BIAS: state[_BIAS] * self.std + self.mean} if _BIAS in state else {}
        return {**state, _WEIGHT: state[_WEIGHT] * self.std, **bias}

    def unfold(self, head: nn.Module) -> None:
        """Undoes `folded`. Half precision cannot tell the year 2021 from 2024, except in standard units."""
        with torch.no_grad():
            for name, parameter in head.named_parameters():
                parameter.sub_(self.mean if name == "bias" else 0).div_(self.std)

    def fit(self, head: nn.Linear, outputs: np.ndarray, targets: np.ndarray, source: str, report: Report) -> None:
        """Rescales a kept head whose `outputs`, in standard units, are further from `targets` than a run can move them.

        A head whose outputs hardly differ is not stretched, which would make its weights huge.
        """
        if np.square(outputs - (targets - self.mean) / self.std).mean() > _OTHER_UNITS:
            own = Scale.of(outputs, centred=head.bias is not None)
            own._replace(std=max(own.std, 1 / self.std)).unfold(head)
            report(f"The numbers of {source} are far from these labels, so its head is rescaled to them")

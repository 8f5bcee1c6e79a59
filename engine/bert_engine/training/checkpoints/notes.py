"""What a checkpoint knows of its run, besides the Engine's state."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from bert_engine.data.fingerprints import Fingerprints
from bert_engine.runtime.checkpoint import DamagedCheckpoint, read_manifest
from bert_engine.support.errors import UserError

VERSION = 2


@dataclass(frozen=True)
class BestStep:
    step: int
    metrics: dict[str, float]
    details: list[str]


@dataclass(frozen=True)
class Progress:
    seconds: float = 0.0  # spent in steps
    first_loss: float | None = None
    validated_step: int | None = None  # the last that `best` takes into account
    best: BestStep | None = None


@dataclass(frozen=True)
class Notes:
    config: dict[str, Any]  # every value as resolved, by dotted key
    fingerprints: Fingerprints
    source_weights: str | None  # the digest of those of `model.init_from`
    template: dict[str, str]  # the digest of each of its files; format 1 has none
    progress: Progress = Progress()

    @property
    def task(self) -> str:
        return self.config.get("task.name", "masked_lm")

    def as_json(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self)}

    @classmethod
    def from_json(cls, values: Mapping[str, Any], source: object) -> "Notes":
        if (version := values.get("version")) not in (1, VERSION):
            raise UserError(f"{source} must hold a run in format 1 or {VERSION}; got {version}")
        progress = dict(values.get("progress", {}))
        if progress.get("best"):
            progress["best"] = BestStep(**progress["best"])
        return cls(
            values["config"],
            Fingerprints(**values["fingerprints"]),
            values["source_weights"],
            values.get("template", {}),
            Progress(**progress),
        )


def read_notes(checkpoint: Path) -> Notes | None:
    """None if they are damaged."""
    try:
        return Notes.from_json(read_manifest(checkpoint).notes, checkpoint)
    except DamagedCheckpoint:
        return None

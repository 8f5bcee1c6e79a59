"""What a checkpoint knows of its run, besides the Engine's state."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from bert_engine.data.fingerprints import Fingerprints
from bert_engine.migrations.checkpoints import upgrade_notes
from bert_engine.runtime.checkpoint import DamagedCheckpoint, read_manifest
from bert_engine.support.errors import UserError

VERSION = 3


@dataclass(frozen=True)
class BestStep:
    step: int
    metrics: dict[str, float]
    details: list[str]
    tuned: dict[str, Any] = field(default_factory=dict)  # the keys that its validation chose


@dataclass(frozen=True)
class Progress:
    seconds: float = 0.0  # spent in steps
    first_loss: float | None = None
    validated_step: int | None = None  # the last that `best` takes into account
    best: BestStep | None = None
    tuned: dict[str, Any] = field(default_factory=dict)  # the keys that the last validation chose
    ended_early: bool = False  # by `train.patience` or a callback


@dataclass(frozen=True)
class Notes:
    config: dict[str, Any]  # every value as resolved, by dotted key
    fingerprints: Fingerprints
    source_weights: str | None  # the digest of those of `model.init_from`
    template: dict[str, str]  # the digest of each of its files
    progress: Progress = Progress()
    learned: dict[str, Any] = field(default_factory=dict)  # the keys that the model keeps in place of the config's
    source_name: str | None = None  # on the hub; None for a folder

    @property
    def task(self) -> str:
        return self.config["task.name"]

    def with_tuned(self, tuned: Mapping[str, Any]) -> "Notes":
        return replace(self, learned={**self.learned, **tuned})

    def as_json(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self)}

    @classmethod
    def from_json(cls, values: Mapping[str, Any], source: object) -> "Notes":
        values = upgrade_notes(dict(values))
        if (version := values.get("version")) != VERSION:
            raise UserError(f"{source} must hold a run in format 1 to {VERSION}; got {version}")
        progress = dict(values["progress"])
        if progress.get("best"):
            progress["best"] = BestStep(**progress["best"])
        return cls(
            values["config"],
            Fingerprints(**values["fingerprints"]),
            values["source_weights"],
            values["template"],
            Progress(**progress),
            values["learned"],
            values.get("source_name"),
        )


def read_notes(checkpoint: Path) -> Notes | None:
    """Returns None if they are damaged."""
    try:
        return Notes.from_json(read_manifest(checkpoint).notes, checkpoint)
    except DamagedCheckpoint:
        return None

"""Finds the checkpoint that a run goes on from, and decides whether it may."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from engine.data.fingerprints import Fingerprints
from engine.errors import UserError
from engine.runtime.checkpoint import DamagedCheckpoint, verify
from engine.runtime.config import EngineConfig
from engine.training.config import RunConfig
from engine.training.folder import RunFolder

NOTES_VERSION = 1

# These change how a step is computed or reported, or how many follow, but not what a step learns from.
_MAY_CHANGE = {
    *("train.steps", "train.epochs", "train.micro_batch_size", "train.cuda_graph", "engine.device"),
    *("train.log_every", "train.valid_every", "train.checkpoint_every", "train.keep_checkpoints"),
    *("engine.gradient_checkpointing", "engine.gelu_checkpoint"),
    *("engine.normalize_invertible", "engine.attn_dropout_checkpoint"),
}
# These are compared by what they lead to.
_PATHS = {"output", "data.cache", "data.train", "data.valid", "data.tokenizer", "model.init_from"}


@dataclass(frozen=True)
class Notes:
    """What a checkpoint knows of its run, besides the Engine's state."""

    config: dict[str, Any]  # every value as resolved, by dotted key
    fingerprints: Fingerprints
    source_weights: str | None  # the digest of those of `model.init_from`

    @property
    def task(self) -> str:
        return self.config.get("task.name", "masked_lm")

    def as_json(self) -> dict[str, Any]:
        return {"version": NOTES_VERSION, **asdict(self)}

    @classmethod
    def from_json(cls, values: Mapping[str, Any], source: object) -> "Notes":
        if (version := values.get("version")) != NOTES_VERSION:
            raise UserError(f"{source} must hold a pretraining run in format {NOTES_VERSION}; got {version}")
        return cls(values["config"], Fingerprints(**values["fingerprints"]), values["source_weights"])


@dataclass(frozen=True)
class Resumption:
    step: int
    notes: Notes

    def check_config(self, config: RunConfig) -> None:
        """Refuses, by key, what would make the rest of the run another run."""
        then = self.notes.config
        changes = [
            f"{key} was {then[key]} and is now {value}"
            for key, value in config.flat().items()
            if key not in _MAY_CHANGE | _PATHS and then.get(key, value) != value
        ]
        if changes:
            raise self.refusal(config, "; ".join(changes))

    def refusal(self, config: RunConfig, change: str) -> UserError:
        return UserError(
            f"the run in {config.output} cannot go on from step {self.step}: {change}. "
            "Put that back, or start a new run with another output"
        )

    def check_length(self, config: RunConfig, report: Callable[[str], None]) -> None:
        """Another number of steps stretches the schedule, so the rate jumps."""
        before, now = self.notes.config["train.steps"], config.total_steps
        if now < self.step:
            raise self.refusal(config, f"train.steps is now {now}, which it is past")
        if now != before:
            old, new = (with_total_steps(config.engine, steps).rate(self.step) for steps in (before, now))
            report(
                f"train.steps was {before} and is now {now}: "
                f"the next step's learning rate was {old:.4g} and is now {new:.4g}"
            )


def with_total_steps(config: EngineConfig, steps: int) -> EngineConfig:
    return config.model_copy(update={"schedule": config.schedule.model_copy(update={"total_steps": steps})})


def find_resumption(folder: RunFolder, report: Callable[[str], None]) -> Resumption | None:
    """From the last checkpoint that is whole. None where the run has yet to save one."""
    steps = folder.kept_steps()
    for step in reversed(steps):
        try:
            manifest = verify(folder.checkpoint(step))
        except DamagedCheckpoint as damage:
            report(f"Passing over a checkpoint: {damage}")
        else:
            return Resumption(manifest.step, Notes.from_json(manifest.notes, folder.checkpoint(step)))
    if steps:
        raise UserError(f"every checkpoint in {folder.checkpoints} is damaged; move that folder away to start again")
    return None

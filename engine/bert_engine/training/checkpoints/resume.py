"""Finds the checkpoint that a run goes on from, and decides whether it may."""

from collections.abc import Callable
from dataclasses import dataclass

from bert_engine.config.run import RunConfig
from bert_engine.runtime.checkpoint import DamagedCheckpoint, verify
from bert_engine.runtime.config import EngineConfig
from bert_engine.support.errors import UserError
from bert_engine.training.checkpoints.notes import Notes
from bert_engine.training.folder import RunFolder

# These change how a step is computed or reported, or how many follow, but not what a step learns from.
_MAY_CHANGE = {
    *("train.steps", "train.epochs", "train.micro_batch_size", "train.cuda_graph", "engine.device"),
    *("train.log_every", "train.valid_every", "train.checkpoint_every", "train.keep_checkpoints"),
    *(
        "train.keep_best",
        "train.patience",
        "train.best_metric",
        "train.report_to",
        "engine.peer_timeout",
        "engine.shard",
    ),
    *("engine.gradient_checkpointing", "engine.gelu_checkpoint"),
    *("engine.normalize_invertible", "engine.attn_dropout_checkpoint"),
}
# These are compared by what they lead to.
_PATHS = {"output", "data.cache", "data.train", "data.valid", "data.tokenizer", "model.init_from"}


@dataclass(frozen=True)
class Resumption:
    step: int
    notes: Notes

    def check_config(self, config: RunConfig) -> None:
        """Refuses, by key, what would make the rest of the run another run.

        A key that the checkpoint lacks came with a later release, whose default is what the earlier one did.
        """
        then, now = config.flat_defaults() | self.notes.config, config.flat()
        if {then["engine.precision"], now["engine.precision"]} == {"bf16", "fp8"}:  # FP8 has no state of its own
            then["engine.precision"] = now["engine.precision"]
        may_differ = {*_MAY_CHANGE, *_PATHS, *config.idle_keys()}
        changes = [
            f"{key} was {then.get(key)} and is now {now.get(key)}"
            for key in now | then
            if key not in may_differ and then.get(key) != now.get(key)
        ]
        if changes:
            raise self.refusal(config, "; ".join(changes))

    def refusal(self, config: RunConfig, change: str) -> UserError:
        return UserError(
            f"the run in {config.output} cannot go on from step {self.step}: {change}. "
            "Put that back, or start a new run with another output"
        )

    def check_length(self, config: RunConfig, report: Callable[[str], None]) -> None:
        """Another number of steps stretches the schedule, so the rate may jump."""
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


def decay_start(config: EngineConfig, steps: int) -> int | None:
    """Returns the step whose checkpoint a wsd run keeps, so that it can be given more steps."""
    return with_total_steps(config, steps).schedule.decay_start() if config.schedule.name == "wsd" else None


def before_decay(found: Resumption, config: RunConfig, folder: RunFolder, report: Callable[[str], None]) -> Resumption:
    """Returns `found`, or for a run that was given more steps, the checkpoint before a wsd decay that has begun."""
    before = found.notes.config["train.steps"]
    start = decay_start(config.engine, before)
    if start is None or config.total_steps <= before or found.step <= start:
        return found
    earlier = _last_whole(folder, [step for step in folder.kept_steps() if step <= start], report)
    if earlier:
        report(f"With more steps, the run goes back from step {found.step} to step {earlier.step}, before its decay")
    return earlier or found


def find_resumption(folder: RunFolder, report: Callable[[str], None]) -> Resumption | None:
    """Returns the last checkpoint that is whole, or None where the run has yet to save one."""
    steps = folder.kept_steps()
    if steps and not (found := _last_whole(folder, steps, report)):
        raise UserError(f"every checkpoint in {folder.checkpoints} is damaged; move that folder away to start again")
    return found if steps else None


def _last_whole(folder: RunFolder, steps: list[int], report: Callable[[str], None]) -> Resumption | None:
    for step in reversed(steps):
        try:
            manifest = verify(folder.checkpoint(step))
        except DamagedCheckpoint as damage:
            report(f"Passing over a checkpoint: {damage}")
        else:
            return Resumption(manifest.step, Notes.from_json(manifest.notes, folder.checkpoint(step)))
    return None

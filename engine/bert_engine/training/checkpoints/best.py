"""The best model so far, by the task's metric."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from bert_engine.metrics import Scores, merit
from bert_engine.runtime.engine import Engine
from bert_engine.runtime.host_memory import HostMemory
from bert_engine.support.atomic import writing
from bert_engine.support.errors import UserError
from bert_engine.training.checkpoints.notes import BestStep, read_notes
from bert_engine.training.checkpoints.weights import save_tensors
from bert_engine.training.folder import RunFolder
from bert_engine.training.logging.metrics import last_metrics


def best_file(folder: RunFolder, step: int) -> Path:
    """Returns where the weights of the best step are, unless they are those of the checkpoint that names it."""
    return folder.checkpoints / f"best-{step:08d}.safetensors"


def read_best(folder: RunFolder, step: int, remedy: str) -> dict[str, Tensor]:
    try:
        return load_file(best_file(folder, step))
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"cannot read the best model so far, {best_file(folder, step)}: {error}. Put it back, or {remedy}"
        ) from None


def kept_metrics(folder: RunFolder) -> dict[str, Any]:
    """Returns the validation of a finished run's `model/`, with the last line of training up to its step."""
    notes = read_notes(folder.checkpoint(steps[-1])) if (steps := folder.kept_steps()) else None
    if not notes or not (best := notes.progress.best):
        return last_metrics(folder.metrics)
    return {**last_metrics(folder.metrics, up_to=best.step), **best.metrics, "step": best.step}


class Best:
    """Every process knows the step. The first holds its weights, which reach the disk only along with a checkpoint."""

    def __init__(self, metric: str, tie_margin: float, trainer: Engine, folder: RunFolder) -> None:
        self._metric, self._tie_margin, self._trainer, self._folder = metric, tie_margin, trainer, folder
        self._weights: dict[str, Tensor] = {}
        on_gpu = trainer.world.is_main and trainer.device.type == "cuda"
        self._memory = HostMemory(4 * p.numel() for p in trainer.module.parameters() if on_gpu and p.requires_grad)
        self._filed_step: int | None = None
        self.found: BestStep | None = None
        self.outputs: Tensor | None = None  # of its validation, for the table of its mistakes

    def restore(self, found: BestStep | None, step: int) -> None:
        """As the checkpoint of `step` has it, which the module has just loaded."""
        self.found = found
        with suppress(OSError, SafetensorError):  # A run can do without that table.
            self.outputs = load_file(self._outputs_file(found.step))["outputs"] if found else None
        if found and found.step == step:
            self._copy_weights()
        elif found and self._trainer.world.is_main:
            remedy = "set train.keep_best=false to end with the last step's"
            self._weights, self._filed_step = read_best(self._folder, found.step, remedy), found.step

    def consider(self, step: int, scores: Scores) -> None:
        """Of equals, as on a small validation set that is soon all right, the one with the lower loss."""
        if self.found is None or self._beats(scores.metrics, self.found.metrics):
            self.found = BestStep(step, scores.metrics, list(scores.details), dict(scores.tuned))
            self.outputs = scores.outputs
            self._copy_weights()

    def weights(self) -> dict[str, Tensor]:
        return self._weights if self.found else self._trainer.trained_weights()

    def save(self, step: int) -> None:
        """Ahead of the checkpoint of `step`, which holds the weights itself if that is the best."""
        if self.found and self.outputs is not None:
            save_tensors({"outputs": self.outputs}, self._outputs_file(self.found.step))
        if self.found and self.found.step not in (step, self._filed_step):
            save_tensors(self._weights, self._file(self.found.step))
            self._filed_step = self.found.step

    def prune(self) -> None:
        """Removes the files that no checkpoint points to."""
        notes = (read_notes(self._folder.checkpoint(step)) for step in self._folder.kept_steps())
        steps = {one.progress.best.step for one in notes if one and one.progress.best}
        with writing(self._folder.checkpoints):
            for name, file_of in (("best", self._file), ("outputs", self._outputs_file)):
                for file in set(self._folder.checkpoints.glob(f"{name}-*.safetensors")) - set(map(file_of, steps)):
                    file.unlink()

    def _beats(self, new: dict[str, float], old: dict[str, float]) -> bool:
        first, second = (merit(self._metric, metrics[self._metric]) for metrics in (new, old))
        is_tie = first == second or abs(first - second) < self._tie_margin
        return new["valid_loss"] < old["valid_loss"] if is_tie else first > second

    def _copy_weights(self) -> None:
        """Over those of the last best, so that the host holds them once."""
        for name, tensor in self._trainer.trained_weights().items():
            kept = self._weights.get(name)
            self._weights[name] = self._memory.copy(tensor) if kept is None else kept.copy_(tensor)

    def _file(self, step: int) -> Path:
        return best_file(self._folder, step)

    def _outputs_file(self, step: int) -> Path:
        return self._folder.checkpoints / f"outputs-{step:08d}.safetensors"

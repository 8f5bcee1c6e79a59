"""The best model so far, by the task's metric."""

import math
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from bert_engine.metrics import Scores
from bert_engine.support.atomic import writing
from bert_engine.support.errors import UserError
from bert_engine.training.checkpoints.notes import BestStep, read_notes
from bert_engine.training.checkpoints.weights import save_tensors, trained_state
from bert_engine.training.folder import RunFolder


class Best:
    """Every process knows the step. The first holds its weights, which reach the disk only along with a checkpoint."""

    def __init__(self, metric: str, module: nn.Module, folder: RunFolder, holds_weights: bool) -> None:
        self._metric, self._module, self._folder, self._holds_weights = metric, module, folder, holds_weights
        self._weights: dict[str, Tensor] = {}
        self._filed_step: int | None = None
        self.found: BestStep | None = None

    def restore(self, found: BestStep | None, step: int) -> None:
        """As the checkpoint of `step` has it, which the module has just loaded."""
        self.found = found
        if found is None or not self._holds_weights:
            return
        if found.step == step:
            self._copy_weights()
            return
        try:
            self._weights, self._filed_step = load_file(self._file(found.step)), found.step
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"cannot read the best model so far, {self._file(found.step)}: {error}. "
                "Put it back, or set train.keep_best=false to end with the last step's"
            ) from None

    def consider(self, step: int, scores: Scores) -> None:
        """Of equals, as on a small validation set that is soon all right, the one with the lower loss."""
        if self.found is None or self._merit(scores.metrics) > self._merit(self.found.metrics):
            self.found = BestStep(step, scores.metrics, list(scores.details))
            if self._holds_weights:
                self._copy_weights()

    def weights(self) -> dict[str, Tensor]:
        return self._weights or trained_state(self._module)

    def save(self, step: int) -> None:
        """Ahead of the checkpoint of `step`, which holds the weights itself if that is the best."""
        if self.found and self.found.step not in (step, self._filed_step):
            save_tensors(self._weights, self._file(self.found.step))
            self._filed_step = self.found.step

    def prune(self) -> None:
        """Removes the files that no checkpoint points to."""
        notes = (read_notes(self._folder.checkpoint(step)) for step in self._folder.kept_steps())
        needed = {self._file(one.progress.best.step) for one in notes if one and one.progress.best}
        with writing(self._folder.checkpoints):
            for file in set(self._folder.checkpoints.glob("best-*.safetensors")) - needed:
                file.unlink()

    def _merit(self, metrics: dict[str, float]) -> tuple[float, float]:
        value = -metrics[self._metric] if self._metric.endswith("loss") else metrics[self._metric]
        return -math.inf if math.isnan(value) else value, -metrics["valid_loss"]

    def _copy_weights(self) -> None:
        """Over those of the last best, so that the host holds them once."""
        for name, tensor in trained_state(self._module).items():
            self._weights.setdefault(name, torch.empty_like(tensor, device="cpu")).copy_(tensor)

    def _file(self, step: int) -> Path:
        return self._folder.checkpoints / f"best-{step:08d}.safetensors"

"""What lies where in a run's output folder."""

from pathlib import Path

SWEEP_SUMMARY = "summary.csv"  # beside the folders of its runs


class RunLayout:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.jsonl"
        self.plot = path / "loss.png"
        self.tensorboard = path / "tensorboard"
        self.checkpoints = path / "checkpoints"
        self.template = path / "template"  # all of `model` but the trained weights
        self.model = path / "model"
        self.report = path / "report"  # the kept model's mistakes on the validation set
        self.adapter = path / "adapter"
        self.cache = path / "cache"  # unless data.cache names another
        self.mark = path / ".bert-engine-run"  # says that the files beside it are a run's
        self.lock = path / ".bert-engine-lock"

    def always_written(self) -> tuple[Path, ...]:
        """Returns what any run may write anew, without a look at what is there."""
        return self.config, self.metrics, self.plot, self.tensorboard, self.checkpoints, self.template, self.model

    def owned(self) -> tuple[Path, ...]:
        """Returns all that no other command may write over."""
        return *self.always_written(), self.report, self.adapter, self.cache, self.mark

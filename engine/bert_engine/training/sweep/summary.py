"""A sweep's results: a table with a row for each run, and the mean and spread of each setting."""

import csv
import math
import statistics
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bert_engine.inference.corpus.writers import as_text
from bert_engine.metrics import merit
from bert_engine.support.atomic import replacing
from bert_engine.support.errors import UserError
from bert_engine.training.sweep.grid import FOLD_KEY, Trial

_REPEATS = ("engine.seed", FOLD_KEY)  # Runs that differ only in these are samples of one setting.
_EARLIER = "earlier sweep"


class Outcome(NamedTuple):
    trial: Trial
    status: str
    metrics: dict[str, Any]  # of the model that was kept; empty without one


def check_summary(path: Path) -> None:
    """Refuses to replace a file of that name that no sweep wrote."""
    if path.is_file():
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            if file.readline(20).startswith("run,status,"):
                return
    if path.exists():
        raise UserError(f"the sweep would overwrite {path}, which it did not write; choose another output")


def ranked(outcomes: Sequence[Outcome], metric: str) -> list[Outcome]:
    """Returns the best first. Of equals that is the one with the lower loss, as within a run."""
    return sorted(outcomes, key=lambda one: [-merit(name, one.metrics.get(name)) for name in (metric, "valid_loss")])


def write_summary(path: Path, outcomes: Sequence[Outcome], metric: str) -> None:
    names = [name for one in outcomes for name in one.metrics if name.startswith("valid_")]
    columns = list(dict.fromkeys([metric, *names, "step"]))
    header, rows = ["run", "status", *outcomes[0].trial.values, *columns], []
    for trial, status, metrics in ranked(outcomes, metric):
        cells = [trial.config.output.name, status, *trial.values.values(), *map(metrics.get, columns)]
        rows.append(dict(zip(header, map(as_text, cells), strict=True)))
    rows += _earlier_rows(path, {row["run"] for row in rows})
    with replacing(path) as draft, draft.open("w", encoding="utf-8", errors="replace", newline="") as file:
        writer = csv.DictWriter(file, list({name: None for row in rows for name in row if name}), extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)


def _earlier_rows(path: Path, present: Collection[str]) -> list[dict[str, str]]:
    """Returns the runs that other sweeps finished in this folder. They may have had other data, and are not ranked."""
    if not path.exists():
        return []
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["status"] in ("finished", _EARLIER)]
    return [
        row | {"status": _EARLIER} for row in rows if row["run"] not in present and (path.parent / row["run"]).is_dir()
    ]


def describe_settings(outcomes: Sequence[Outcome], metric: str) -> Iterator[str]:
    """Yields a line for each setting, the best mean first. One with a run that has no score comes after all others."""
    settings: dict[str, list[Outcome]] = {}
    for one in outcomes:
        name = "  ".join(f"{key}={value}" for key, value in one.trial.values.items() if key not in _REPEATS)
        settings.setdefault(name, []).append(one)
    lines, shown = [], metric.removeprefix("valid_")
    for name, runs in settings.items():
        scores = [run.metrics[metric] for run in runs if math.isfinite(merit(metric, run.metrics.get(metric)))]
        failed = sum(run.status != "finished" for run in runs)
        lacking = {"failed": failed, f"finished without {shown}": len(runs) - failed - len(scores)}
        mean = statistics.fmean(scores) if scores else None
        spread = f" ± {statistics.stdev(scores):.4f} over {len(scores)} runs" if len(scores) > 1 else ""
        why = "".join(f" ({count} of {len(runs)} {words})" for words, count in lacking.items() if count)
        score = "no score" if mean is None else f"{mean:.4f}{spread}"
        lines.append((bool(why), -merit(metric, mean), f"  {score}{why}  {name}".rstrip()))
    yield f"{shown} in validation, as the mean ± the standard deviation over seeds and folds:"
    yield from (line for *_, line in sorted(lines, key=lambda entry: entry[:2]))

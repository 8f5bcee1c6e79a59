"""Lets Optuna choose the learning rate and the batch size, and end the runs that lag behind.

python examples/optuna_search.py MODEL TRAIN.csv [--trials N] [--output FOLDER]
"""

import argparse
import tempfile
from pathlib import Path

import optuna

import bert_engine

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("train")
parser.add_argument("--trials", type=int, default=20)
parser.add_argument("--output", type=Path, default=Path("runs/optuna"))
options = parser.parse_args()
options.output.mkdir(parents=True, exist_ok=True)
folder = Path(tempfile.mkdtemp(prefix="study-", dir=options.output))  # A trial must not resume another study's run.


def objective(trial: optuna.Trial) -> float:
    validations: list[float] = []
    pruned = False

    def lags_behind(metrics: dict[str, float]) -> bool:
        nonlocal pruned
        trial.report(metrics["valid_macro_f1"], len(validations))  # by epoch, since the batch sizes differ
        validations.append(metrics["valid_macro_f1"])
        pruned = trial.should_prune()
        return pruned

    keys = {
        "model.init_from": options.model,
        "data.train": options.train,
        "engine.optimizer.lr": trial.suggest_float("lr", 1e-5, 5e-4, log=True),
        "train.batch_size": trial.suggest_categorical("batch_size", [16, 32, 64]),
        "output": folder / str(trial.number),
    }
    result = bert_engine.train("classify", keys, callback=lags_behind)
    if pruned:
        raise optuna.TrialPruned
    return result.metrics["valid_macro_f1"]


study = optuna.create_study(direction="maximize", pruner=optuna.pruners.MedianPruner(n_warmup_steps=1))
study.optimize(objective, n_trials=options.trials)
print(f"Macro F1 {study.best_value:.4f} with {study.best_params}, in {folder / str(study.best_trial.number)}")

"""Runs a sweep. Each run resumes or is found finished as any other, so a sweep needs no state of its own."""

import gc
from collections.abc import Sequence

from bert_engine.runtime.distributed.world import join_world
from bert_engine.runtime.reports import Diverged
from bert_engine.support.errors import UserError
from bert_engine.support.run_layout import SWEEP_SUMMARY
from bert_engine.training.logging.display import Display
from bert_engine.training.reuse import reusing
from bert_engine.training.run import OutOfMemory, run
from bert_engine.training.sweep.grid import Trial
from bert_engine.training.sweep.summary import Outcome, check_summary, describe_settings, ranked, write_summary


def sweep(trials: Sequence[Trial]) -> None:
    """Under torchrun every process calls it, and all take part in each run."""
    first = trials[0].config
    world = join_world(first.engine.device, timeout=first.engine.peer_timeout)
    say, summary = Display(quiet=not world.is_main).say, first.output.parent / SWEEP_SUMMARY
    world.on_main(lambda: check_summary(summary))
    outcomes, metric = [Outcome(trial, "waiting", {}) for trial in trials], None
    with reusing():
        for number, trial in enumerate(trials):
            say(f"Run {number + 1} of {len(trials)}: {'  '.join(map('='.join, trial.values.items()))}")
            try:
                result = run(trial.config)
            except (Diverged, OutOfMemory) as error:
                say(f"This run has failed, and the sweep goes on: {error}")
                outcomes[number] = Outcome(trial, "diverged" if isinstance(error, Diverged) else "out of memory", {})
            else:
                outcomes[number], metric = Outcome(trial, "finished", result.metrics), metric or result.metric
            gc.collect()  # The run's model and graphs must leave the device before the next one comes.
            world.on_main(lambda metric=metric: write_summary(summary, outcomes, metric or "valid_loss"))  # type: ignore[misc]
    if metric is None:
        raise UserError(f"every run of the sweep has failed; {summary} says how")
    for line in describe_settings(outcomes, metric):
        say(line)
    say(f"The best run is {ranked(outcomes, metric)[0].trial.config.output}, and all are listed in {summary}")

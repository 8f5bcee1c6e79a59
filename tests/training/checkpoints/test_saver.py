"""A checkpoint is written while training goes on."""

import errno
import os
import shutil
import signal
import threading
import time

from bert_engine.cli import main
from bert_engine.runtime import checkpoint
from bert_engine.training.logging.plot import Plot
from bert_engine.training.steps import Stepper
from bert_engine.training.validation import Validation
from tests.training.runs import assert_same_run


def hold_the_first_write(monkeypatch, until_step, then=lambda: None):
    """Returns a list that gets whether training reached that step while the write was held."""
    reached, outcome, write, learn = threading.Event(), [], checkpoint.save_file, Stepper.learn

    def held(*arguments, **options):
        outcome.append(reached.wait(20))
        write(*arguments, **options)

    def watching(stepper, *arguments, **options):
        if stepper.trainer.steps == until_step and not reached.is_set():
            reached.set()
            then()
        return learn(stepper, *arguments, **options)

    monkeypatch.setattr(checkpoint, "save_file", held)
    monkeypatch.setattr(Stepper, "learn", watching)
    return outcome


def test_steps_go_on_during_a_write_which_holds_none_of_them(new_run, monkeypatch, device):
    settings = {"train.steps": 8, "train.checkpoint_every": 4, "engine.device": device.type}
    run, resumed = new_run(**settings), new_run("resumed", **settings)
    outcome = hold_the_first_write(monkeypatch, until_step=7)
    run.finish()
    assert outcome and all(outcome)
    shutil.copytree(run.output, resumed.output, ignore=shutil.ignore_patterns("model", "step-00000008"))
    assert_same_run(resumed.finish(), run)


def test_a_signal_during_a_write_saves_the_later_step_too(new_run, monkeypatch):
    run = new_run(**{"train.steps": 8, "train.checkpoint_every": 4})
    hold_the_first_write(monkeypatch, until_step=6, then=lambda: os.kill(os.getpid(), signal.SIGTERM))
    assert main(run.arguments()) == 128 + signal.SIGTERM
    assert [checkpoint.verify(folder).step for folder in sorted(run.output.glob("checkpoints/step-*"))] == [4, 6]


def test_the_last_checkpoints_two_files_the_plot_and_the_report_do_not_wait_for_each_other(new_run, monkeypatch):
    all_four, write = threading.Barrier(4, timeout=20), checkpoint.save_file
    monkeypatch.setattr(checkpoint, "save_file", lambda *arguments: (all_four.wait(), write(*arguments)))
    monkeypatch.setattr(Plot, "draw", lambda _: all_four.wait())
    monkeypatch.setattr(Validation, "write_mistakes", lambda _: all_four.wait())
    assert new_run(**{"train.checkpoint_every": 6}).finish().checkpoints() == [6]
    assert not all_four.broken


def test_a_failed_write_stops_the_run_with_its_cause_before_the_next_checkpoint(new_run, monkeypatch, capsys):
    learn = Stepper.learn

    def full_disk(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def slow_after_the_checkpoint(stepper, *arguments, **options):
        time.sleep(0.5 if stepper.trainer.steps > 20 else 0)
        return learn(stepper, *arguments, **options)

    monkeypatch.setattr(checkpoint, "save_file", full_disk)
    monkeypatch.setattr(Stepper, "learn", slow_after_the_checkpoint)
    run = new_run(**{"train.steps": 100, "train.checkpoint_every": 20, "train.valid_every": 100})
    assert "cannot save a checkpoint" in (message := run.refusal(capsys)) and "No space left" in message
    assert len(run.records("loss")) < 40 and not run.checkpoints()

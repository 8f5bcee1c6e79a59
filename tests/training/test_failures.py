"""A run loses nothing, and says when it has failed."""

import errno
import json
import os
import pty
import re
import shutil
import signal
import sys
import tracemalloc

import pytest

from bert_engine.cli import main
from bert_engine.runtime import checkpoint
from bert_engine.training.folder import RunFolder
from bert_engine.training.logging import metrics, plot
from bert_engine.training.logging.tensorboard import TensorBoardLog
from tests.training.forks import Forks
from tests.training.runs import ROOT, assert_same_run, before_micro_batch, scale_losses, stop, wait_until


def full_disk(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.slow
def test_a_terminal_that_closes_saves_the_run(new_run):
    run = new_run(**dict.fromkeys(["train.steps", "train.checkpoint_every", "train.valid_every"], 10**6))
    ours, theirs = pty.openpty()
    process = Forks(run.arguments(), os.ttyname(theirs), TERM="xterm")
    try:
        assert wait_until(lambda: run.records("loss"), process)
        os.close(ours), os.close(theirs)
        os.kill(process.processes[0].pid, signal.SIGHUP)
        assert process.wait(timeout=60) == 128 + signal.SIGHUP
    finally:
        process.kill()
    assert run.checkpoints() == [run.series("loss")[-1][0]]


def test_under_nohup_a_hang_up_changes_nothing(new_run, monkeypatch):
    before_micro_batch(monkeypatch, 2, lambda: os.kill(os.getpid(), signal.SIGHUP))
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert new_run().finish().checkpoints()[-1] == 6
    finally:
        signal.signal(signal.SIGHUP, previous)


@pytest.mark.parametrize("command", ["pretrain", "prepare"])
def test_a_pipe_without_a_reader_ends_nothing_and_leaves_nothing_to_fail_at_exit(new_run, monkeypatch, command):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert main(new_run().arguments(command)) == 0
        pipe.flush()


def test_a_loss_that_explodes_ends_the_run_early_with_the_cause(new_run, capsys):
    run = new_run(**{"engine.optimizer.lr": 50, "train.steps": 200})
    assert re.search(r"diverged.*engine.optimizer.lr \(now 50\)", run.refusal(capsys))
    assert len(run.records("loss")) < 40 and not (run.output / "model").exists()


def test_a_run_too_short_to_be_given_up_fails_at_its_end(new_run, capsys):
    run = new_run(**{"engine.optimizer.lr": 50, "train.steps": 3})
    assert "diverged" in run.refusal(capsys) and not (run.output / "model").exists()


def test_a_loss_that_stays_wild_pushes_out_no_good_checkpoint(new_run, monkeypatch, capsys):
    scale_losses(monkeypatch, factor := [1])
    before_micro_batch(monkeypatch, 6, lambda: factor.insert(0, 100))
    run = new_run(**{"train.steps": 100, "train.keep_checkpoints": 1, "train.valid_every": 100})
    assert "saved at step 4" in run.refusal(capsys) and run.checkpoints() == [4]


def test_a_spike_is_no_failure_and_a_stop_during_it_saves(new_run, monkeypatch):
    scale_losses(monkeypatch, factor := [1])
    before_micro_batch(monkeypatch, 3, lambda: factor.insert(0, 100))
    before_micro_batch(monkeypatch, 5, lambda: factor.insert(0, 1))
    run = stop(new_run(**{"train.keep_checkpoints": 1}), monkeypatch, micro_batch=5)
    assert run.checkpoints() == [2, 4]
    assert run.finish().checkpoints() == [6]


@pytest.mark.parametrize(
    ("owner", "method"), [(TensorBoardLog, "_add"), (plot.Plot, "draw"), (metrics.MetricsFile, "_flush")]
)
def test_a_log_on_a_full_disk_gets_one_warning_and_the_training_goes_on(new_run, monkeypatch, capsys, owner, method):
    with monkeypatch.context() as patch:
        before_micro_batch(patch, 2, lambda: patch.setattr(owner, method, full_disk))
        assert new_run().finish().checkpoints()[-1] == 6
    shown = capsys.readouterr()
    assert shown.out.count("No space left") == 1 and not shown.err


def test_lines_that_met_a_full_disk_are_written_once_there_is_room(new_run, monkeypatch):
    flush = metrics.MetricsFile._flush
    before_micro_batch(monkeypatch, 2, lambda: monkeypatch.setattr(metrics.MetricsFile, "_flush", full_disk))
    before_micro_batch(monkeypatch, 5, lambda: monkeypatch.setattr(metrics.MetricsFile, "_flush", flush))
    assert [step for step, _ in new_run().finish().series("loss")] == [1, 2, 3, 4, 5, 6]


@pytest.mark.skipif(sys.platform != "linux", reason="finds the folder through /proc")
def test_a_run_follows_its_folder(new_run, monkeypatch, capsys):
    run, moved, unbroken = new_run(), new_run("moved"), new_run("unbroken").finish()
    before_micro_batch(monkeypatch, 3, lambda: run.output.rename(moved.output))
    run.finish()
    assert capsys.readouterr().out.count("was moved") == 1 and not run.output.exists()
    assert_same_run(moved, unbroken)


@pytest.mark.skipif(sys.platform != "linux", reason="finds the folder through /proc")
def test_a_checkpoint_that_was_being_written_follows_the_folder(new_run, monkeypatch):
    run, moved, write = new_run(), new_run("moved"), checkpoint.save_file

    def move_first(*arguments):
        if not moved.output.exists():
            run.output.rename(moved.output)
        write(*arguments)

    monkeypatch.setattr(checkpoint, "save_file", move_first)
    run.finish()
    assert moved.checkpoints() == [2, 4, 6] and moved.weights() and not run.output.exists()


def test_a_folder_that_is_deleted_ends_the_run_with_one_message(new_run, monkeypatch, capsys):
    run = new_run()
    before_micro_batch(monkeypatch, 3, lambda: shutil.rmtree(run.output))
    assert re.fullmatch(r".* was deleted.*\n", run.refusal(capsys)) and not run.output.exists()


@pytest.mark.parametrize("damage", [lambda file: file.write_text("{}"), os.remove])
def test_a_damaged_template_is_named_and_reaches_no_model(stopped, capsys, damage):
    for file in (stopped.output / "template").iterdir():
        whole = file.read_bytes()
        damage(file)
        assert f"{file} is damaged" in stopped.refusal(capsys)
        assert main(["export", str(stopped.output)]) == 1 and f"{file} is damaged" in capsys.readouterr().err
        file.write_bytes(whole)
    assert not any(stopped.output.glob("*model*"))


def test_a_template_damaged_during_the_run_is_named_and_can_be_mended(new_run, monkeypatch, capsys):
    run, other = new_run(), new_run("other").finish()
    file = run.output / "template/tokenizer_config.json"
    before_micro_batch(monkeypatch, 2, lambda: file.write_text(""))
    assert f"{file} is damaged" in run.refusal(capsys)
    shutil.copy(other.output / "template" / file.name, file)
    assert_same_run(run.finish(), other)


@pytest.fixture
def of_release_1(new_run):
    run = new_run(**{"model.hidden_size": 4, "model.num_hidden_layers": 1, "train.steps": 3})
    shutil.copytree(ROOT / "tests/stored/release-1/run", run.output)
    return run


def test_a_template_without_digests_must_at_least_parse(of_release_1, capsys):
    (of_release_1.output / "template/tokenizer_config.json").write_text('{"cut')
    assert "tokenizer_config.json is damaged" in of_release_1.refusal(capsys)


def test_a_key_that_a_checkpoint_lacks_is_compared_with_its_default(of_release_1, capsys):
    assert "data.valid_mask_ratio was None" in of_release_1.refusal(capsys, **{"data.valid_mask_ratio": 0.3})
    assert of_release_1.finish(**{"task.name": "masked_lm"}).checkpoints() == [2, 3]


def test_a_long_log_is_plotted_from_a_sample_and_cut_from_its_end(tmp_path, monkeypatch, plots):
    folder, steps, parsed = RunFolder(tmp_path), 100_000, []
    with folder.metrics.open("w") as file:
        file.writelines(f'{{"step": {n}, "loss": 1.5, "valid_loss": 2, "seconds": {n}}}\n' for n in range(1, steps + 1))
    for module in (plot, metrics):
        monkeypatch.setattr(module, "parse", lambda line: parsed.append(None) or json.loads(line or "{}"))
    drawing = plot.Plot(folder)
    tracemalloc.start()
    metrics.MetricsFile(folder.metrics, steps - 5).close()
    drawing._catch_up()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    drawing.draw()
    assert peak < folder.metrics.stat().st_size / 4 and len(parsed) < steps / 5
    assert metrics.last_metrics(folder.metrics)["step"] == steps - 5 and folder.plot.exists()


def test_fill_mask_takes_a_checkpoint_and_a_run_that_has_not_finished(stopped, capsys):
    def guesses(source):
        capsys.readouterr()
        assert main(["fill-mask", str(source), "ba [MASK] bi"]) == 0
        return capsys.readouterr().out

    assert main(["export", str(stopped.output)]) == 0
    before = stopped.files()
    last = guesses(stopped.output / "model-3")
    assert last == guesses(stopped.output) == guesses(stopped.output / "checkpoints/step-00000003")
    assert guesses(stopped.output / "checkpoints/step-00000002") != last
    assert stopped.files() == before


def test_a_tiny_model_gets_a_count_that_says_something(new_run, capsys):
    new_run().finish()
    assert re.search(r"Training \d,\d{3} parameters", capsys.readouterr().out)


@pytest.mark.parametrize("key", ["train.shuffle", "train.zzz", "model.colour"])
def test_a_key_that_is_like_no_other_gets_the_keys_of_its_section(new_run, capsys, key):
    assert f"the keys there are {key.split('.')[0]}." in new_run().refusal(capsys, **{key: 1})

"""Stopping a run and going on with it, and what a run may do to its folder."""

import errno
import os
import shutil
import signal

import pytest

from bert_engine.cli import main
from bert_engine.runtime import checkpoint
from bert_engine.tasks.masked_lm import task
from bert_engine.training.folder import RunFolder
from tests.training.runs import NO_DROPOUT, ROOT, assert_same_run, before_micro_batch, stop, write_text


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize(
    "recipe",
    [{}, {"engine.precision": "fp16", "model.next_sentence": True, "engine.optimizer.name": "lamb"}],
)
def test_a_signal_saves_the_last_finished_step_and_the_rest_is_exact(new_run, monkeypatch, device, number, recipe):
    settings = {"train.micro_batch_size": 3, "engine.device": device.type, **recipe}
    run = stop(new_run(**settings), monkeypatch, micro_batch=11, number=number)  # the second of step 4
    assert run.checkpoints() == [2, 3] and run.series("loss")[-1][0] == 3
    assert not (run.output / "model").exists()
    assert_same_run(run.finish(), new_run("unbroken", **settings).finish())


def test_a_run_goes_on_without_a_key_that_had_no_effect(new_run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("bert_engine.tasks.refuse_idle_overrides", lambda *_: None)  # as in 0.2
        stop(new_run(**{"engine.optimizer.momentum": 0.5}), monkeypatch, micro_batch=4)
    assert_same_run(new_run().finish(), new_run("unbroken").finish())


def test_a_validation_that_a_signal_broke_off_is_made_up_for(new_run, monkeypatch):
    run, run_model = new_run(), task.run_model

    def stopping(model, batch):
        if not model.training:
            os.kill(os.getpid(), signal.SIGTERM)
        return run_model(model, batch)

    with monkeypatch.context() as patch:
        patch.setattr(task, "run_model", stopping)
        assert main(run.arguments()) == 128 + signal.SIGTERM
    assert run.checkpoints() == [2, 3] and not run.records("valid_loss")
    assert_same_run(run.finish(), new_run("unbroken").finish())


def test_a_run_outlives_the_reader_of_its_output(new_run, monkeypatch):
    def broken(_):
        raise BrokenPipeError

    before_micro_batch(monkeypatch, 2, lambda: monkeypatch.setattr("sys.stdout.write", broken))
    assert new_run().finish().checkpoints()[-1] == 6


def test_a_finished_run_says_so_and_changes_nothing(new_run, capsys):
    run = new_run().finish()
    before = run.files()
    capsys.readouterr()
    run.finish()
    assert "is finished" in capsys.readouterr().out and run.files() == before


def test_a_run_that_died_before_its_export_ends_with_one(new_run):
    run = new_run().finish()
    shutil.rmtree(run.output / "model")
    assert_same_run(run.finish(), new_run("unbroken").finish())


def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(stopped, new_run, capsys):
    weights = next((stopped.output / "checkpoints/step-00000003").glob("weights-*"))
    weights.write_bytes(weights.read_bytes()[:-4] + b"oops")
    with (stopped.output / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 4, "lo')
    stopped.finish()
    shown = capsys.readouterr().out
    assert f"{weights} is damaged" in shown and "Resuming from step 2" in shown
    assert_same_run(stopped, new_run("unbroken").finish())


def test_with_every_checkpoint_damaged_the_run_does_not_silently_start_again(stopped, capsys):
    for manifest in stopped.output.glob("checkpoints/*/checkpoint.json"):
        manifest.write_text("")
    assert "every checkpoint" in stopped.refusal(capsys)


def test_a_full_disk_stops_the_run_and_leaves_the_checkpoint_before(stopped, new_run, monkeypatch, capsys):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "save_file", full)
        assert "No space left" in stopped.refusal(capsys, **{"train.keep_checkpoints": 1})
    assert stopped.checkpoints() == [2, 3]
    assert_same_run(stopped.finish(), new_run("unbroken").finish())


def test_what_does_not_alter_the_learning_may_change(new_run, monkeypatch, corpus, tmp_path):
    run, moved = stop(new_run(**NO_DROPOUT), monkeypatch, micro_batch=4), shutil.copytree(corpus, tmp_path / "moved")
    run.output = run.output.rename(tmp_path / "renamed")
    run.finish(
        output=run.output,
        **{"data.train": moved / "train.txt", "data.valid": moved / "valid.txt", "data.tokenizer": moved / "vocab.txt"},
        **{"data.cache": tmp_path / "cache", "train.micro_batch_size": 3, "train.valid_every": 5},
        **{"engine.gradient_checkpointing": True, "engine.gelu_checkpoint": True, "train.checkpoint_every": 5},
    )
    assert run.values("loss") == pytest.approx(new_run("unbroken", **NO_DROPOUT).finish().values("loss"), abs=1e-5)


def test_more_steps_go_on_from_a_finished_run_and_show_both_rates(new_run, capsys):
    run = new_run().finish()
    before = run.weights()["cls.predictions.bias"].clone()
    (run.output / "model/README.md").write_text("mine")
    run.finish(**{"train.steps": 11})
    assert "learning rate was 0 and is now 0.0015" in capsys.readouterr().out
    assert [step for step, _ in run.series("loss")] == list(range(1, 12))
    assert not run.weights()["cls.predictions.bias"].equal(before)
    assert (run.output / "model/README.md").read_text() == "mine"


def test_any_other_change_is_refused_by_key_and_touches_nothing(stopped, capsys, tmp_path):
    write_text(tmp_path / "other.txt", 120, seed=3)
    before = stopped.files()
    changes = {
        **{"engine.optimizer.lr": 0.1, "engine.seed": 1, "engine.precision": "bf16", "train.batch_size": 4},
        **{"model.hidden_size": 32, "model.hidden_dropout_ratio": 0, "data.mask_ratio": 0.3, "train.steps": 2},
        **{"model.init_from": stopped.output / "template", "data.train": tmp_path / "other.txt"},
    }
    for key, value in changes.items():
        assert key in stopped.refusal(capsys, **{key: value})
    assert stopped.files() == before


def test_a_trained_vocabulary_outlives_the_cache(new_run, monkeypatch):
    settings = {"data.tokenizer": None, "data.vocab_size": 60}
    run = stop(new_run(**settings), monkeypatch, micro_batch=4)
    vocabulary = (run.output / "template/tokenizer.json").read_text()
    shutil.rmtree(run.output / "cache")
    assert run.finish().checkpoints()[-1] == 6
    assert (run.output / "model/tokenizer.json").read_text() == vocabulary


def test_two_runs_cannot_share_a_folder(stopped, capsys):
    with RunFolder(stopped.output).claimed():
        assert "another run is using" in stopped.refusal(capsys)
    assert stopped.finish().checkpoints()[-1] == 6


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl", "loss.png", "model/weights", "checkpoints/last"])
def test_files_that_the_run_did_not_write_are_never_overwritten(new_run, capsys, name):
    run = new_run()
    assert "no-such-file" in run.refusal(capsys, **{"data.train": "no-such-file"})  # This must not claim the folder.
    (run.output / name).parent.mkdir(parents=True)
    (run.output / name).write_text("mine")
    assert name.split("/")[0] in run.refusal(capsys)
    assert (run.output / name).read_text() == "mine"


def test_other_files_may_lie_beside_a_run(new_run):
    run = new_run()
    run.output.mkdir()
    (run.output / "notes.txt").write_text("mine")
    assert (run.finish().output / "notes.txt").read_text() == "mine"


def test_a_model_that_someone_put_into_the_run_is_not_replaced(stopped, capsys):
    (stopped.output / "model").mkdir()
    (stopped.output / "model/model.safetensors").write_text("mine")
    assert "did not write" in stopped.refusal(capsys)


def test_a_finished_model_without_checkpoints_is_not_trained_over(new_run, capsys):
    run = new_run().finish()
    shutil.rmtree(run.output / "checkpoints")
    assert "holds a finished model" in run.refusal(capsys)


def test_a_run_saved_in_format_1_is_still_exported_and_resumed(new_run, capsys):
    settings = {"model.hidden_size": 4, "model.num_hidden_layers": 1, "train.steps": 3}
    run = new_run(**settings)
    shutil.copytree(ROOT / "tests/stored/release-1/run", run.output)
    assert main(["export", str(run.output)]) == 0
    later = new_run("later", **settings).finish(**{"model.init_from": run.output / "model-2"})
    assert later.values("valid_loss")[0] == pytest.approx(run.values("valid_loss")[0], abs=1e-5)
    assert run.finish().checkpoints() == [2, 3]
    assert "Resuming from step 2" in capsys.readouterr().out

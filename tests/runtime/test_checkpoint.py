import errno
import json
import os
import resource
import signal
from pathlib import Path

import pytest
import torch
from torch import nn

from bert_engine import initialize
from bert_engine.runtime import checkpoint
from bert_engine.runtime.checkpoint import DamagedCheckpoint
from bert_engine.support.errors import UserError
from tests.runtime.toys import assert_identical, batch, micro_step, toy_trainer, train, weights

VERSION_1 = Path(__file__).parents[1] / "stored/release-1/checkpoint"


@pytest.fixture
def saved(tmp_path):
    """A trainer one step past the checkpoint in the folder."""
    trainer = toy_trainer()
    train(trainer, 1)
    trainer.save_checkpoint(tmp_path / "saved", notes={"answer": [4, 2]})
    train(trainer, 1)
    return trainer, tmp_path / "saved"


@pytest.mark.parametrize(
    ("precision", "optimizer"), [("fp32", "adamw"), ("bf16", "lamb"), ("fp16", "adamw"), ("fp16", "muon")]
)
@pytest.mark.parametrize("stop", [6, 7], ids=["between steps", "within a step"])
def test_a_resumed_engine_goes_on_bit_for_bit(device, tmp_path, precision, optimizer, stop):
    def run(trainer, micro_batches):
        reports = [micro_step(trainer, *batch(index)) for index in micro_batches]
        return [report.result() for report in reports if report]

    config = {"precision": precision, "optimizer": {"name": optimizer}, "schedule": {"total_steps": 8}}
    unbroken = toy_trainer(device, dropout=0.3, seed=5, accumulation_steps=2, **config)
    for _ in range(2):  # A skipped step, which lowers fp16's loss scale.
        unbroken.backward(unbroken(*batch(0)) * torch.inf)
        unbroken.step()
    run(unbroken, range(stop))
    unbroken.save_checkpoint(tmp_path)
    resumed = toy_trainer(device, dropout=0.3, weights_seed=1, accumulation_steps=2, **config)
    run(resumed, range(3))
    resumed.load_checkpoint(str(tmp_path))
    assert run(resumed, range(stop, 12)) == run(unbroken, range(stop, 12))
    assert_identical(weights(resumed), weights(unbroken))


def test_a_checkpoint_of_format_version_1_still_loads():
    """It was saved after two steps of `nn.Linear(2, 1)` from ones, with gradients of one."""
    assert json.loads((VERSION_1 / "checkpoint.json").read_text())["version"] == 1
    model = nn.Linear(2, 1)
    trainer = initialize(model, {"device": "cpu", "optimizer": {"lr": 0.125, "weight_decay": 0}})
    assert trainer.load_checkpoint(VERSION_1) == {"made": "for the tests"}
    torch.testing.assert_close(model.weight, torch.full((1, 2), 0.75))
    trainer.backward(model(torch.ones(2)) * 0)  # With no gradient, only the loaded moments can move it.
    assert trainer.step().result().step == 3
    mean, variance = 0.9 * (1 - 0.9**2) / (1 - 0.9**3), 0.98 * (1 - 0.98**2) / (1 - 0.98**3)
    torch.testing.assert_close(model.weight, torch.full((1, 2), 0.75 - 0.125 * mean / variance**0.5))


def test_tied_weights_are_stored_once_and_read_without_an_engine(tmp_path):
    model = nn.Sequential(nn.Embedding(100, 100), nn.BatchNorm1d(100), nn.Linear(100, 100))
    model[2].weight = model[0].weight
    initialize(model, {"device": "cpu"}).save_checkpoint(tmp_path)
    assert_identical(checkpoint.read_weights(tmp_path), dict(model.state_dict()))
    assert checkpoint.verify(tmp_path).files["weights"]["bytes"] < 2 * model[0].weight.nbytes


def test_the_loss_scale_stays_behind_when_the_precision_changes(tmp_path):
    toy_trainer(precision="fp16").save_checkpoint(tmp_path / "fp16")
    toy_trainer().save_checkpoint(tmp_path / "fp32")
    for precision, source, scale in [("fp32", "fp16", 1), ("fp16", "fp32", 2**16)]:
        trainer = toy_trainer(precision=precision)
        trainer.load_checkpoint(tmp_path / source)
        trainer.backward(trainer(*batch(0)) / 8)
        assert trainer.step().result().loss_scale == scale


def flip_a_late_digit(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("file", ["checkpoint.json", "weights-*", "optimizer-*"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 100), flip_a_late_digit])
def test_damage_is_named_and_the_engine_is_left_as_it_was(saved, file, damage):
    trainer, folder = saved
    before, path = weights(trainer), next(folder.glob(file))
    damage(path)
    for read in (trainer.load_checkpoint, checkpoint.verify):
        with pytest.raises(DamagedCheckpoint, match=path.name):
            read(folder)
    assert trainer.steps == 2
    assert_identical(weights(trainer), before)
    trainer.save_checkpoint(folder)
    assert checkpoint.verify(folder).step == 2


def test_what_does_not_fit_is_refused_with_the_reason(saved):
    trainer, folder = saved
    with pytest.raises(UserError, match="no checkpoint at"):
        trainer.load_checkpoint(folder / "elsewhere")
    with pytest.raises(UserError, match=r"optimizer\.name is lamb, but .* adamw"):
        toy_trainer(optimizer={"name": "lamb"}).load_checkpoint(folder)
    trainer.module.unused = nn.Linear(3, 4, bias=False)
    with pytest.raises(UserError, match=r"no unused.bias; unused.weight must be \[4, 3\], and is \[3, 3\]"):
        trainer.load_checkpoint(folder)
    manifest = folder / "checkpoint.json"
    manifest.write_text(manifest.read_text().replace('"version": 2', '"version": 3'))
    with pytest.raises(UserError, match=r"version 3.*upgrade"):
        trainer.load_checkpoint(folder)


def test_saving_again_replaces_the_checkpoint_and_keeps_other_files(saved):
    trainer, folder = saved
    (folder / "weights-mine.safetensors").write_text("mine")
    assert checkpoint.read_manifest(folder).notes == {"answer": [4, 2]}
    trainer.save_checkpoint(folder)
    manifest = checkpoint.verify(folder)
    assert manifest.step == 2
    ours = {"checkpoint.json", manifest.file_name("weights"), manifest.file_name("optimizer")}
    assert set(os.listdir(folder)) == ours | {"weights-mine.safetensors"}
    checkpoint.remove_checkpoint(folder)
    assert not os.listdir(folder.parent)


def test_a_file_of_somebody_elses_is_not_overwritten(tmp_path):
    theirs = tmp_path / "checkpoint.json"
    theirs.write_text("{}")
    for destination in (tmp_path, theirs):
        with pytest.raises(UserError, match=r"checkpoint\.json is"):
            toy_trainer().save_checkpoint(destination)
    assert theirs.read_text() == "{}"


@pytest.mark.parametrize("name", ["saved", "new"])
def test_a_save_that_runs_out_of_space_leaves_the_earlier_checkpoint_and_no_litter(saved, name):
    trainer, folder = saved
    files = set(folder.parent.rglob("*"))
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))  # Too little for the moments.
    try:
        with pytest.raises(UserError, match=f"cannot save a checkpoint in .*{os.strerror(errno.EFBIG)}"):
            trainer.save_checkpoint(folder.with_name(name))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert set(folder.parent.rglob("*")) == files
    assert checkpoint.verify(folder).step == 1


@pytest.mark.parametrize("name", ["saved", "new"])
def test_at_every_moment_of_a_save_the_folder_holds_a_whole_checkpoint_or_is_absent(saved, monkeypatch, name):
    """What another process sees at each change of the disk is what a kill at that moment would leave."""
    trainer, folder = saved
    target, seen = folder.with_name(name), []

    def watched(change):
        def watching(*args, **kwargs):
            change(*args, **kwargs)
            seen.append(checkpoint.verify(target).step if target.exists() else None)

        return watching

    for owner, change in [(os, "fsync"), (Path, "rename"), (Path, "replace"), (Path, "unlink")]:
        monkeypatch.setattr(owner, change, watched(getattr(owner, change)))
    trainer.save_checkpoint(target)
    assert (seen[0], seen[-1]) == (1 if name == "saved" else None, 2)

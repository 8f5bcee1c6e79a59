"""What the commands write is the same each time, destroys nothing, and fails with one message."""

import shutil
import subprocess
import sys

import pytest
import torch
from safetensors import safe_open

from bert_engine.cli import main
from bert_engine.training.checkpoints.weights import save_tensors
from tests.training.runs import stop


def test_the_same_weights_have_the_same_bytes(tmp_path):
    notes, files = {"step": "3", "source": 'C:\\café "a"\n'}, [tmp_path / str(number) for number in range(12)]
    for file in files:
        save_tensors({"b": torch.ones(2), "a": torch.arange(3)}, file, notes)
    assert len({file.read_bytes() for file in files}) == 1
    with safe_open(files[0], "pt") as stored:
        assert stored.metadata() == notes | {"format": "pt"} and stored.get_tensor("a").tolist() == [0, 1, 2]


def test_a_run_that_starts_again_does_not_overwrite_its_source_through_a_link(new_run, monkeypatch, tmp_path, capsys):
    model, run = new_run("first").finish().output / "model", stop(new_run(), monkeypatch, micro_batch=2)
    shutil.rmtree(run.output / "checkpoints")
    shutil.copy(model / "model.safetensors", run.output / "template")
    (tmp_path / "link").symlink_to(run.output / "template")
    before = run.files()
    assert "would be overwritten" in run.refusal(capsys, **{"model.init_from": tmp_path / "link"})
    assert run.files() == before


def test_an_export_follows_a_link_to_an_empty_folder_and_no_other(new_run, corpus, tmp_path):
    run, other = new_run().finish(), new_run("other", **{"engine.seed": 5}).finish()
    (tmp_path / "empty").mkdir()
    before, text = other.files(), (corpus / "train.txt").read_bytes()
    for number, target in enumerate([other.output / "model", corpus, corpus / "train.txt", tmp_path / "empty"]):
        (link := tmp_path / f"link-{number}").symlink_to(target)
        assert main(["export", str(run.output), "--output", str(link)]) == (target.name != "empty")
    (run.output / "model-6").symlink_to(other.output / "model")
    assert main(["export", str(run.output), "--step", "6"]) == 1
    assert (tmp_path / "empty/model.safetensors").is_file()
    assert other.files() == before and (corpus / "train.txt").read_bytes() == text


def test_a_cache_in_a_folder_of_the_user_s_leaves_their_files_alone(new_run, tmp_path):
    (tmp_path / "digests.json").write_text("[1]")
    assert main(new_run().arguments("prepare", **{"data.cache": tmp_path})) == 0
    assert (tmp_path / "digests.json").read_text() == "[1]"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_result_that_cannot_be_printed_gets_one_message(new_run):
    command = [sys.executable, "-m", "bert_engine", "export", new_run().finish().output]
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (1, "bert-engine: cannot write: No space left on device\n")


def test_fine_tuning_without_a_task_is_asked_for_it(new_run, capsys):
    for arguments in (new_run().arguments("finetune"), new_run().arguments(**{"data.label_column": "topic"})):
        assert main(arguments) == 1
        assert "task.name is required" in capsys.readouterr().err
    assert main(new_run().arguments("finetune", **{"task.name": "masked_lm"})) == 0

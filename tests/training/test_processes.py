"""Runs in several processes, and runs that are killed. BERT_ENGINE_TEST_KILLS=20 makes the latter a longer trial."""

import itertools
import os
import random
import re
import shutil
import signal
import time
from functools import partial

import pytest

from bert_engine.cli import main
from tests.training.runs import NO_DROPOUT, assert_same_run, wait_until, write_text

pytestmark = pytest.mark.slow
LONG = {"train.steps": 10**6, "train.checkpoint_every": 10**6, "train.valid_every": 10**6}


@pytest.fixture
def start():
    """Starts a run, and ends it with the test at the latest."""
    started = []

    def launch(run, *arguments, torchrun=False, **settings):
        started.append((run.start_torchrun if torchrun else run.start)(*arguments, **settings))
        return started[-1]

    yield launch
    for process in started:
        process.terminate()
        process.wait(timeout=60)


@pytest.mark.parametrize(
    ("processes", "recipe"),
    [
        (2, {"train.batch_size": 7}),
        (3, {"train.batch_size": 2, "model.next_sentence": True}),
        (2, {"train.batch_size": 5, "model.family": "modernbert", "model.window": 3}),
    ],
)
def test_several_processes_give_the_losses_of_one(new_run, start, processes, recipe):
    """No batch divides evenly, and the second leaves one process without a row."""
    settings = {**NO_DROPOUT, **recipe, "train.steps": 20, "train.valid_every": 10, "train.checkpoint_every": 10}
    several = new_run("several", **settings)
    process = start(several, processes, **{"train.micro_batch_size": 3})
    alone = new_run("alone", **settings).finish()
    assert process.wait(timeout=300) == 0, several.log.read_text()
    for key in ("loss", "valid_loss", "valid_accuracy"):
        assert several.values(key) == pytest.approx(alone.values(key), abs=1e-5)
    assert several.log.read_text().count("step 20/20  loss") == 1


def test_a_signal_to_one_process_saves_all_and_other_numbers_of_them_go_on(new_run, start, device):
    settings = {**NO_DROPOUT, **LONG, "engine.schedule": "{name: constant, warmup_ratio: 0}"}
    settings |= {"engine.device": device.type, "engine.precision": "fp32"}
    run, alone = new_run(**settings), new_run("alone", **settings)
    process = start(run, 3, **{"engine.shard": True})
    assert wait_until(lambda: run.records("loss"), process), run.log.read_text()
    process.processes[1].terminate()
    assert process.wait(timeout=60) == 128 + signal.SIGTERM
    last = run.series("loss")[-1][0]
    assert run.checkpoints() == [last] and "Stopped by SIGTERM" in run.log.read_text()

    assert start(run, 2, **{"engine.shard": True, "train.steps": last + 3}).wait() == 0, run.log.read_text()
    shorter = {"train.steps": last + 6}
    assert run.finish(**shorter).values("loss") == pytest.approx(alone.finish(**shorter).values("loss"), abs=1e-4)


def test_a_batch_per_device_grows_with_the_processes_and_stays_when_fewer_go_on(new_run, start, capsys):
    settings = {**NO_DROPOUT, "engine.schedule": "{name: constant, warmup_ratio: 0}", "train.steps": 6}
    run = new_run(**settings, **{"train.batch_size_per_device": 3})
    assert start(run, 2, **{"train.steps": 3}).wait() == 0, run.log.read_text()
    run.finish()
    assert "keeps its 6 rows a step" in capsys.readouterr().out
    alone = new_run("alone", **settings, **{"train.batch_size": 6}).finish()
    assert run.values("loss") == pytest.approx(alone.values("loss"), abs=1e-5)
    assert "train.batch_size has no effect" in run.refusal(capsys, **{"train.batch_size": 6})


def test_a_signal_to_torchrun_abandons_a_long_step(new_run, start):
    run = new_run(**LONG, **{"train.batch_size": 400_000, "train.micro_batch_size": 1})
    process = start(run, 2, torchrun=True)
    assert wait_until((run.output / "metrics.jsonl").exists, process), run.log.read_text()
    time.sleep(1)
    process.terminate()
    assert process.wait(timeout=25) != 0
    assert "Stopped by SIGTERM" in run.log.read_text() and not run.records("loss")


def test_under_torchrun_only_the_first_process_exports(stopped, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "any")
    for rank in ("1", "0"):
        monkeypatch.setenv("RANK", rank)
        assert main(["export", str(stopped.output)]) == 0
        assert (stopped.output / "model-3").exists() == (rank == "0")


def test_when_one_process_dies_the_rest_exit_and_the_lock_is_free(new_run, start, device):
    run = new_run(**LONG, **{"engine.device": device.type})
    process = start(run, 2)
    assert wait_until(lambda: run.records("loss"), process), run.log.read_text()
    process.processes[1].kill()
    assert process.wait(timeout=25) != 0
    assert "engine/bert_engine/cli.py" not in run.log.read_text()  # no traceback of ours
    assert run.finish(**{"train.steps": 2}).checkpoints() == [2]


def test_a_process_that_hangs_is_given_up_after_the_time_that_was_set(new_run, start, device):
    run = new_run(**LONG, **{"engine.peer_timeout": 8, "engine.device": device.type})
    group = start(run, 2)
    first, second = group.processes
    assert wait_until(lambda: run.records("loss"), group), run.log.read_text()
    os.kill(second.pid, signal.SIGSTOP)
    first.join(60)
    second.kill()
    log = run.log.read_text()
    if device.type == "cuda" and first.exitcode == -signal.SIGABRT:  # NCCL has the same time-out, and may come first.
        assert "Timeout(ms)=8000" in log
    else:
        assert first.exitcode == 1 and "peer_timeout (now 8 seconds)" in log and "Traceback" not in log


def test_when_torchrun_is_killed_its_workers_save_and_exit(new_run, start):
    run = new_run(**LONG | {"train.steps": 5000})
    process = start(run, 1, torchrun=True)
    assert wait_until(lambda: run.records("loss"), process), run.log.read_text()
    process.kill()
    wait_until(lambda: re.search("Stopped by SIGHUP|Finished", run.log.read_text()))
    assert run.checkpoints()[0] < 5000


@pytest.mark.gpu
def test_nccl_on_one_gpu_gives_the_run_without_it(new_run, start):
    settings = {"engine.device": "cuda", "model.hidden_size": 128, "train.micro_batch_size": 3}
    run = new_run(**settings)
    assert start(run, 1).wait(timeout=300) == 0, run.log.read_text()
    assert_same_run(run, new_run("plain", **settings).finish())


def test_a_run_that_is_killed_again_and_again_ends_as_an_unbroken_one(new_run, start, device, tmp_path):
    kills = int(os.environ.get("BERT_ENGINE_TEST_KILLS", 3 if device.type == "cpu" else 1))
    write_text(tmp_path / "long.txt", 20_000, seed=4)
    settings = {"data.train": tmp_path / "long.txt", "engine.device": device.type, "train.micro_batch_size": 3}
    settings |= {"train.steps": 40 * kills + 40, "train.checkpoint_every": 5, "train.valid_every": 7}
    settings |= {"engine.optimizer.name": "muon", "engine.schedule": "{name: wsd, decay_ratio: 0.8}"}
    run, draw = new_run(**settings), random.Random(0)

    def tokenizing(_):
        return any(run.output.glob("cache/tokens-*/spool/train"))

    def training(step):
        return len(run.records("loss")) > step

    def saving(step):
        return training(step) and any(run.output.glob("checkpoints/.step-*.partial"))

    for phase in itertools.islice(itertools.cycle([training, tokenizing, saving]), kills):
        if phase is tokenizing:
            shutil.rmtree(run.output / "cache")
        step, process = len(run.records("loss")) + draw.randrange(6, 16), start(run)
        assert wait_until(partial(phase, step), process), run.log.read_text()
        time.sleep(0 if phase is saving else draw.uniform(0, 0.05))
        process.kill()
        assert process.wait() == -signal.SIGKILL
    assert start(run).wait(timeout=300) == 0, run.log.read_text()

    unbroken = new_run("unbroken", **settings)
    assert start(unbroken).wait(timeout=300) == 0
    assert_same_run(run, unbroken)
    assert not any(run.output.rglob("*.partial"))
    assert [step for step, _ in run.series("loss")] == list(range(1, settings["train.steps"] + 1))

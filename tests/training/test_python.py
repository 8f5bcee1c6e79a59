"""`bert_engine.train`, from a script and in a notebook."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import yaml

import bert_engine
from bert_engine.training.signals import Stopped
from tests.training.runs import assert_same_run, before_micro_batch, stop

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def train(run, **more):
    return bert_engine.train(run.config, run.settings | more)


def test_it_gives_the_run_of_the_command_and_its_last_metrics(new_run):
    run = new_run()
    result = train(run)
    assert (result.output, result.model) == (run.output, run.output / "model")
    assert result.metrics == run.records("loss")[-1] | run.records("valid_loss")[-1]
    assert train(run) == result
    assert_same_run(run, new_run("command").finish())


def test_the_config_may_be_a_mapping_which_stays_as_it_was_and_any_thread_may_call(new_run):
    run = new_run()
    config = yaml.safe_load(run.config.read_text())
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(bert_engine.train, config, run.settings | {"train.steps": 2}).result().metrics["step"] == 2
    assert config == yaml.safe_load(run.config.read_text())


def test_tables_in_memory_give_the_run_of_their_files(new_run, corpus):
    import datasets
    import pandas

    texts = {name: {"text": (corpus / f"{name}.txt").read_text().split("\n\n")} for name in ("train", "valid")}
    splits = {
        "train": datasets.Dataset.from_dict(texts["train"]),
        "validation": datasets.Dataset.from_dict(texts["valid"]),
    }
    frames, both, files = new_run("frames"), new_run("both"), new_run("files").finish()
    train(frames, **{f"data.{name}": pandas.DataFrame(columns) for name, columns in texts.items()})
    train(both, **{"data.train": datasets.DatasetDict(splits), "data.valid": None})
    assert_same_run(frames, files)
    assert_same_run(both, files)


def test_a_mistake_is_an_exception(new_run):
    with pytest.raises(ValueError, match=r"did you mean train\.steps"):
        train(new_run(), **{"train.setps": 1})


@pytest.fixture
def _not_under_nohup():
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, previous)


@pytest.mark.usefixtures("_not_under_nohup")
@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGHUP, Stopped)])
def test_a_signal_saves_and_raises_and_the_caller_keeps_its_handlers_and_threads(new_run, monkeypatch, number, error):
    def state():
        return [*map(signal.getsignal, SIGNALS), set(threading.enumerate()), torch.get_num_threads()]

    new_run("first").finish()  # Whatever a library starts on import is not the run's.
    run, before = new_run(), state()
    before_micro_batch(monkeypatch, 4, lambda: os.kill(os.getpid(), number))
    with pytest.raises(error):
        train(run)
    assert run.checkpoints() == [2, 3] and state() == before
    assert train(run).metrics["step"] == 6 and state() == before


def test_a_notebook_gets_one_bar_that_is_replaced_in_place(new_run, monkeypatch, capsys):
    from IPython.core.interactiveshell import InteractiveShell

    shown = []
    shell = type(
        "Shell", (), {"display_pub": type("Publisher", (), {"publish": lambda **output: shown.append(output)})}
    )
    monkeypatch.setattr(InteractiveShell, "initialized", lambda: True)
    monkeypatch.setattr(InteractiveShell, "instance", lambda: shell)
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    train(new_run())
    assert len({output["transient"]["display_id"] for output in shown}) == 1
    assert shown[-1]["data"]["text/html"].startswith('<progress value="6" max="6">')
    assert "tokens/s" not in capsys.readouterr().out


def test_the_seconds_add_up_the_steps_across_a_stop(new_run, monkeypatch):
    run = stop(new_run(), monkeypatch, micro_batch=4).finish()
    seconds = {record["step"]: record["seconds"] for record in run.records("loss")}
    assert sorted(set(seconds.values())) == list(seconds.values()) and seconds[1] > 0
    assert [record["seconds"] for record in run.records("valid_loss")] == [seconds[3], seconds[6]]

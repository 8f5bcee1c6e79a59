"""Weights & Biases and MLflow: the real clients, with their records in local files."""

import json
import struct
import sys
import threading

import pytest

from tests.training.runs import stop


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
    settings |= {f"WANDB_{name}_DIR": tmp_path / "wandb-home" for name in ("CONFIG", "CACHE", "DATA")}
    settings |= {
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.chdir(tmp_path)


def wandb_records(file):
    """The file is a LevelDB log after a header of 7 bytes: blocks of 32 KiB, in which a record may come in pieces."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        size, kind = struct.unpack_from("<4xHB", data, at)
        record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):  # a whole one, or its last piece
            yield Record.FromString(record)
            record = b""


def wandb_history(file):
    for record in wandb_records(file):
        yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}


@pytest.mark.slow
def test_wandb_gets_the_numbers_and_a_resumed_run_goes_on_under_its_id(new_run, monkeypatch, capsys):
    threads = set(threading.enumerate())
    run = stop(new_run(**{"train.report_to": "wandb"}), monkeypatch, micro_batch=4).finish()
    assert "cannot log" not in capsys.readouterr().out
    files = sorted(run.output.glob("wandb/offline-run-*/*.wandb"))
    assert len(files) == 2 and files[0].name == files[1].name
    history = [row for file in files for row in wandb_history(file)]
    for key in ("loss", "valid_loss"):
        assert [(row["_step"], row[key]) for row in history if key in row] == run.series(key)
    assert not {thread for thread in threading.enumerate() if "wandb" in thread.name.lower()} - threads


@pytest.mark.slow
def test_mlflow_gets_each_step_once_in_one_run_though_some_are_taken_again(new_run, monkeypatch):
    import mlflow

    run = stop(new_run(**{"train.report_to": "[mlflow]"}), monkeypatch, micro_batch=4)
    (run.output / "checkpoints/step-00000003/checkpoint.json").write_text("")
    run.finish()
    client = mlflow.MlflowClient()
    (record,) = client.search_runs([client.get_experiment_by_name("bert-engine").experiment_id])
    assert (record.info.status, record.data.params["train.batch_size"]) == ("FINISHED", "8")
    for key in ("loss", "valid_loss"):
        points = client.get_metric_history(record.info.run_id, key)
        assert sorted((point.step, point.value) for point in points) == run.series(key)


def test_a_tracker_that_fails_or_is_missing_gets_one_warning_and_the_training_goes_on(new_run, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "no-such-scheme:x")
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert new_run(**{"train.report_to": "[wandb, mlflow]"}).finish().checkpoints()[-1] == 6
    shown = capsys.readouterr().out
    assert shown.count("cannot log to mlflow") == shown.count("run: pip install wandb") == 1


def test_an_unknown_tracker_is_refused(new_run, capsys):
    assert "'wandb' or 'mlflow'" in new_run().refusal(capsys, **{"train.report_to": "comet"})


@pytest.mark.slow
def test_the_trackers_of_an_extended_run_have_no_point_of_the_dropped_decay(new_run, capsys):
    import mlflow

    run = new_run(**{"train.report_to": "[mlflow, wandb]", "engine.schedule.name": "wsd", "train.steps": 10}).finish()
    dropped = run.series("learning_rate")
    run.finish(**{"train.steps": 14})
    assert "cannot log" not in capsys.readouterr().out and run.series("learning_rate")[:10] != dropped
    client = mlflow.MlflowClient()
    (record,) = client.search_runs([client.get_experiment_by_name("bert-engine").experiment_id])
    (file,) = run.output.glob(f"wandb/offline-run-*/run-{(run.output / '.wandb-run').read_text()}.wandb")
    for key in ("loss", "valid_loss", "learning_rate"):
        points = client.get_metric_history(record.info.run_id, key)
        assert sorted((point.step, point.value) for point in points) == run.series(key)
        assert [(row["_step"], row[key]) for row in wandb_history(file) if key in row] == run.series(key)

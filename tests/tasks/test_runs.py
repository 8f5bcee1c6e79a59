"""What holds for every task: micro-batches, processes, resuming, adapters and CUDA graphs."""

import shutil

import pytest
import torch

import bert_engine
from bert_engine.runtime.engine import Engine
from bert_engine.tasks import load_config
from bert_engine.training.gradient_cache import GradientCache
from bert_engine.training.steps import Stepper
from tests.tasks.toys import evaluate, labelled, paired, predict, tagged, write
from tests.training.runs import assert_same_run, wait_until

TASKS = ["classify", "tag", "embed", "rerank"]
ROWS = {"classify": labelled(78), "tag": tagged(78), "embed": paired(78, negatives=2)}
ROWS["rerank"] = paired(78, negatives=3)
VALID = {"classify": labelled(15, 1), "tag": tagged(13, 1), "embed": paired(13, 1, negatives=2)}
VALID["rerank"] = paired(13, 1, negatives=3)
DROPOUT = {"model.attn_dropout_ratio": 0.1, "model.hidden_dropout_ratio": 0.2}
# With so large an epsilon Adam follows the gradient itself, so the weights show any error in it.
PLAIN_DESCENT = {
    "engine.optimizer": "{lr: 100, eps: 1000, weight_decay: 0}",
    "engine.optimizer.lr": 100,
    "engine.schedule": "{name: constant, warmup_ratio: 0}",
    "engine.gradient_clipping": 0,
    "train.keep_best": False,
}


class Killed(BaseException):
    pass


@pytest.fixture
def in_batches_of_64(new_run, tmp_path):
    """A whole batch, and a short one of 14."""

    def make(task, name, most, **settings):
        valid = write(tmp_path / f"{task}.jsonl", VALID[task])
        sizes = {"train.batch_size": 64, "train.micro_batch_size": most, "data.valid": valid}
        return new_run(task, ROWS[task], name, **PLAIN_DESCENT | sizes | settings)

    return make


def assert_same_steps(run, expected, tolerance=1e-4):
    for key in ("loss", "gradient_norm", "valid_loss"):
        assert run.values(key) == pytest.approx(expected.values(key), rel=tolerance) and run.values(key)
    torch.testing.assert_close(run.weights(), expected.weights(), atol=tolerance / 10, rtol=0)


@pytest.mark.parametrize("task", TASKS)
def test_micro_batches_of_9_give_the_loss_and_gradient_of_64(in_batches_of_64, task):
    assert_same_steps(in_batches_of_64(task, "cut", 9).finish(), in_batches_of_64(task, "whole", 64).finish())


@pytest.mark.parametrize("graphs", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_both_passes_of_a_contrastive_batch_have_the_same_dropout(in_batches_of_64, monkeypatch, graphs):
    first, second, preview = [], [], Engine.preview
    latest = torch.zeros(64, 32, device="cuda" if graphs else "cpu")  # A graph can leave its result only in a tensor.

    def follow(cache, batch, gradient, loss):
        outputs = cache.outputs(batch)
        latest[: len(outputs)] = outputs.detach()
        return (outputs * gradient).sum()

    def learn(*arguments, original=Stepper.learn, **options):
        report = original(*arguments, **options)
        second.append(latest.clone())
        return report

    monkeypatch.setattr(Engine, "preview", lambda *a, **k: first.append(preview(*a, **k)) or first[-1])
    monkeypatch.setattr(GradientCache, "loss", follow)
    monkeypatch.setattr(Stepper, "learn", learn)
    settings = {"engine.device": latest.device.type, "engine.optimizer.lr": 0, "train.epochs": 2}
    settings["engine.precision"] = "fp32"
    in_batches_of_64("embed", "run", 9, **DROPOUT, **settings).finish()
    assert len(first) == len(second) == 20
    for one, other in zip(first, second, strict=True):
        torch.testing.assert_close(one[:14], other[:14], atol=1e-6, rtol=0)


@pytest.mark.parametrize("task", TASKS)
def test_a_run_that_was_broken_off_ends_bit_for_bit_as_the_unbroken_one(new_run, monkeypatch, device, task):
    settings = DROPOUT | {
        "train.epochs": 3,
        "train.batch_size": 16,
        "train.micro_batch_size": 9,
        "train.checkpoint_every": 4,
    }
    unbroken, run = (new_run(task, ROWS[task], name, **settings, **{"engine.device": device}) for name in "ab")
    for number in (6, 9):
        with monkeypatch.context() as patch, pytest.raises(Killed):

            def learn(stepper, *arguments, killed_at=number, original=Stepper.learn, **options):
                if stepper.trainer.steps == killed_at:
                    raise Killed
                return original(stepper, *arguments, **options)

            patch.setattr(Stepper, "learn", learn)
            run.finish()
    shutil.rmtree(run.output / "cache")
    assert_same_run(run.finish(), unbroken.finish())


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_a_process_that_is_killed_goes_on_bit_for_bit(new_run, task):
    settings = DROPOUT | {"train.epochs": 20, "train.batch_size": 16, "train.checkpoint_every": 7}
    unbroken, run = (new_run(task, name=name, **settings) for name in "ab")
    with run.start() as process:
        assert wait_until(run.checkpoints, process), run.log.read_text()
        process.kill()
    assert not run.model.exists()
    assert_same_run(run.finish(), unbroken.finish())


def test_a_run_goes_on_with_its_examples_in_another_form_and_with_no_others(new_run, tmp_path, capsys):
    run = new_run("classify", ROWS["classify"]).finish()
    renamed = [row | {"label": row["label"] + "s"} for row in ROWS["classify"]]
    for rows in (ROWS["classify"][1:], renamed):
        assert "have changed" in run.refusal(capsys, **{"data.train": write(tmp_path / "other.csv", rows)})
    run.finish(**{"data.train": write(tmp_path / "same.csv", ROWS["classify"])})


@pytest.mark.parametrize("task", TASKS)
def test_a_table_in_memory_trains_as_its_file_does(new_run, task):
    import datasets
    import pandas

    table = pandas.DataFrame(ROWS[task])
    if task == "classify":
        table["label"] = table["label"].astype("category")
    if task == "tag":
        tags = datasets.List(datasets.ClassLabel(names=["O", "B-art", "I-art", "B-sport", "I-sport"]))
        features = datasets.Features(tokens=datasets.List(datasets.Value("string")), ner_tags=tags)
        table = datasets.Dataset.from_list([features.encode_example(row) for row in ROWS[task]], features)
    run, from_file = (new_run(task, ROWS[task], name) for name in "ab")
    bert_engine.train(task, run.settings | {"data.train": table})
    assert_same_run(run, from_file.finish())


def test_a_config_of_ones_own_has_the_defaults_of_fine_tuning():
    own = {"task": {"name": "tag"}, "data": {"train": "a"}}
    config = load_config(own)
    assert (config.train.epochs, config.train.valid_every, config.engine.optimizer.lr) == (3, "epoch", 5e-5)
    assert load_config(own | {"train": {"steps": 7}}).train.epochs is None


@pytest.mark.gpu
@pytest.mark.parametrize("most", [9, 64])
@pytest.mark.parametrize("task", TASKS)
def test_cuda_graphs_take_the_steps_of_the_cpu(in_batches_of_64, task, most):
    settings = {"train.epochs": 3, "engine.precision": "fp32", "engine.optimizer.lr": 10}
    on_gpu = in_batches_of_64(task, "gpu", most, **settings, **{"engine.device": "cuda", "train.cuda_graph": True})
    assert_same_steps(on_gpu.finish(), in_batches_of_64(task, "cpu", 64, **settings).finish(), 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["Bert", "ModernBert"])
@pytest.mark.parametrize(("task", "metric"), [("classify", "accuracy"), ("tag", "f1"), ("embed", "mrr")])
def test_a_gpu_learns_in_bf16_and_scores_as_the_cpu(new_run, model_of, capsys, family, task, metric):
    model = model_of(family, hidden_size=128, intermediate_size=256)
    settings = {"engine.device": "cuda", "train.epochs": 30, "train.batch_size": 16, "engine.optimizer.lr": 2e-3}
    run = new_run(
        task, ROWS[task], model=model, **settings, **{"train.keep_best": False, "train.checkpoint_every": 999}
    ).finish()
    file = run.settings["data.train"]
    on_gpu, on_cpu = (
        evaluate(capsys, run.output, file, f"engine.device={device}")[metric] for device in ("cuda", "cpu")
    )
    assert 0.75 < on_gpu == pytest.approx(on_cpu, abs=0.05)
    assert len(predict(run.output, file, "engine.device=cuda")) == len(ROWS[task])


@pytest.mark.parametrize("task", TASKS)
def test_adapters_learn_and_the_model_has_them_merged(new_run, capsys, task):
    run = new_run(task, ROWS[task], **{"model.lora": "{rank: 4}", "train.epochs": 3, "train.keep_best": False})
    run.finish(**{"data.valid": (valid := write(run.output.with_suffix(".jsonl"), VALID[task]))})
    assert run.values("valid_loss")[-1] < run.values("valid_loss")[0]
    assert evaluate(capsys, run.output, valid)["loss"] == pytest.approx(run.values("valid_loss")[-1], rel=1e-4)
    assert (run.output / "adapter/adapter_config.json").is_file()


def assert_same_with_weights_and_windows(in_batches_of_64, tmp_path, task, tolerance, **settings):
    rows = [row | {"weight": 1 + number % 5} for number, row in enumerate(ROWS[task])]
    options = {"data.train": write(tmp_path / "weighted.jsonl", rows), "data.weight_column": "weight"}
    options |= {"task.class_weights": "balanced", "data.seq_length": 7, "engine.optimizer.lr": 10, "train.epochs": 2}
    options |= {"task.long_texts": "windows"} if task == "classify" else {}
    cut, whole = in_batches_of_64(task, "cut", 9, **options, **settings), in_batches_of_64(task, "whole", 64, **options)
    assert_same_steps(cut.finish(), whole.finish(), tolerance)


@pytest.mark.parametrize("task", ["classify", "tag"])
def test_weights_and_windows_do_not_depend_on_the_micro_batches(in_batches_of_64, tmp_path, task):
    assert_same_with_weights_and_windows(in_batches_of_64, tmp_path, task, 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("task", ["classify", "tag"])
def test_weights_and_windows_run_in_cuda_graphs(in_batches_of_64, tmp_path, task):
    on_gpu = {"engine.device": "cuda", "engine.precision": "fp32", "train.cuda_graph": True}
    assert_same_with_weights_and_windows(in_batches_of_64, tmp_path, task, 1e-3, **on_gpu)

"""What a run computes, shows and leaves behind."""

import math
import re
import shutil

import pytest
import torch
import yaml

from bert_engine.cli import main
from bert_engine.data.batches import Batches
from bert_engine.data.batches.feeding import micro_batches
from bert_engine.tasks import load_config
from bert_engine.training.steps import Stepper
from tests.training.runs import NO_DROPOUT, assert_same_run, before_micro_batch, scale_losses


def test_a_run_leaves_its_config_metrics_checkpoints_plot_and_model(new_run, plots, capsys):
    run = new_run(**{"train.steps": 7, "train.log_every": 2, "train.keep_checkpoints": 2}).finish()
    assert [step for step, _ in run.series("loss")] == [2, 4, 6, 7]
    assert [step for step, _ in run.series("valid_loss")] == [3, 6, 7]
    assert run.checkpoints() == [6, 7]
    for key in ("tokens_per_second", "learning_rate", "gradient_norm", "loss_scale", "memory_gib"):
        assert len(run.values(key)) == 4 and min(run.values(key)) > 0
    assert all(0 <= accuracy < 0.5 for accuracy in run.values("valid_accuracy"))
    assert (run.output / "loss.png").read_bytes().startswith(b"\x89PNG")

    resolved = yaml.safe_load((run.output / "config.yaml").read_text())
    assert (resolved["engine"]["precision"], resolved["train"]["cuda_graph"]) == ("fp32", False)
    assert resolved["model"]["intermediate_size"] == 64
    shown = capsys.readouterr().out
    assert re.search(r"^step 4/7  loss \d\.\d+  [\d,]+ tokens/s  0:00:\d\d left$", shown, re.M)
    assert "guessed" in shown and "\033" not in shown


def test_its_config_yaml_repeats_the_run(new_run):
    first, second = new_run("first").finish(), new_run("second")
    assert main(["pretrain", str(first.output / "config.yaml"), f"output={second.output}"]) == 0
    assert_same_run(second, first)


def test_a_terminal_gets_a_progress_bar(new_run, capsys, monkeypatch):
    for name, value in {"TTY_COMPATIBLE": "1", "FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "120"}.items():
        monkeypatch.setenv(name, value)
    new_run().finish()
    assert re.search(r"6/6.*━.*loss .* tokens/s .* left", capsys.readouterr().out)


def test_tensorboard_gets_the_same_numbers_though_some_steps_are_taken_again(stopped):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    shutil.rmtree(stopped.output / "checkpoints/step-00000003")
    run = stopped.finish()
    board = events.EventAccumulator(str(run.output / "tensorboard")).Reload()
    for key in ("loss", "valid_loss"):
        assert [(event.step, pytest.approx(event.value)) for event in board.Scalars(key)] == run.series(key)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_it_learns_from_context(new_run, device, precision):
    settings = dict.fromkeys(["train.steps", "train.valid_every", "train.checkpoint_every", "train.log_every"], 250)
    settings |= {"data.seq_length": 8, "train.batch_size": 48, "train.micro_batch_size": 48, "data.mask_ratio": 0.3}
    settings |= {"model.hidden_size": 32, "model.initializer_range": 0.08, "engine.optimizer.lr": 5e-3, **NO_DROPOUT}
    run = new_run(**settings).finish(**{"engine.precision": precision, "engine.device": device.type})
    assert run.values("valid_loss")[-1] < 3  # Word frequencies alone give 3.5.


@pytest.mark.parametrize("recipe", [{}, {"model.next_sentence": True, "engine.optimizer.name": "lamb"}])
def test_accumulation_gives_the_losses_of_one_big_batch(new_run, recipe):
    settings = {**NO_DROPOUT, **recipe, "train.steps": 20, "train.checkpoint_every": 20}
    whole = new_run("whole", **settings).finish()
    for rows in (2, 3):
        parts = new_run(f"by-{rows}", **settings).finish(**{"train.micro_batch_size": rows})
        for key in ("loss", "valid_loss", "gradient_norm"):
            assert parts.values(key) == pytest.approx(whole.values(key), abs=1e-5)


def test_next_sentence_adds_its_mean_to_the_loss(new_run):
    run = new_run(**{"model.next_sentence": True, "train.micro_batch_size": 3}).finish()
    assert run.values("loss")[0] == pytest.approx(math.log(46) + math.log(2), abs=0.05)
    assert run.values("valid_next_sentence_loss")[0] == pytest.approx(math.log(2), abs=0.02)


def test_weight_decay_spares_the_biases_and_norms_of_the_whole_model(new_run):
    """From a trained model, since a new one's biases are zero and would not show it."""
    first = new_run("first", **{"model.next_sentence": True}).finish()
    settings = {"model.init_from": first.output, "model.next_sentence": True, "train.steps": 1}
    plain, decayed = (
        new_run(f"decay-{decay}", **settings).finish(**{"engine.optimizer.weight_decay": decay}).weights()
        for decay in (0, 10)
    )
    spared = {name for name in plain if plain[name].equal(decayed[name])}
    assert spared == {name for name in plain if name.endswith("bias") or "LayerNorm" in name}


def test_validation_has_fixed_masks_and_no_effect_on_training(new_run):
    often, once = (new_run(f"every-{n}").finish(**{"train.valid_every": n}) for n in (1, 100))
    assert often.series("loss") == once.series("loss")
    assert often.series("valid_loss")[-1:] == once.series("valid_loss")
    still = new_run("still").finish(**{"engine.optimizer.lr": 0})
    assert len(set(still.values("valid_loss"))) == 1


def test_epochs_become_steps_and_a_small_corpus_is_repeated(new_run, capsys):
    run = new_run(**{"train.epochs": 2.5, "train.batch_size": 100, "train.micro_batch_size": 100}).finish()
    steps = load_config(run.output / "config.yaml").total_steps
    epochs = float(re.search(r"([\d.]+) epochs", capsys.readouterr().out)[1])
    assert run.series("loss")[-1][0] == steps
    assert epochs * (steps - 1) / steps < 2.5 <= epochs


@pytest.mark.parametrize("next_sentence", [False, True])
def test_a_step_in_which_nothing_is_masked_gives_no_nan(new_run, monkeypatch, next_sentence):
    make = Batches.batch

    def unmasked_at_step_2(self, step, rows=None):
        batch = make(self, step, rows)
        if step == 1:
            batch["labels"].fill_(-100)
        return batch

    monkeypatch.setattr(Batches, "batch", unmasked_at_step_2)
    run = new_run(**{"model.next_sentence": next_sentence}).finish()
    assert run.values("loss")[1] < 1 < run.values("loss")[2]
    assert all(tensor.isfinite().all() for tensor in run.weights().values())


def test_an_fp16_overflow_is_skipped_and_counted(new_run, monkeypatch):
    scale_losses(monkeypatch, factor := [1])
    before_micro_batch(monkeypatch, 3, lambda: factor.insert(0, 1e6))
    before_micro_batch(monkeypatch, 4, lambda: factor.insert(0, 1))
    run = new_run(**{"engine.precision": "fp16"}).finish()
    skipped, scales = run.values("skipped_steps"), run.values("loss_scale")
    assert skipped[2] == skipped[1] + 1 and scales[2] == scales[1] / 2
    assert run.values("gradient_norm")[2] is None
    assert all(tensor.isfinite().all() for tensor in run.weights().values())


@pytest.mark.parametrize("steps", [12, 500])
def test_a_loss_that_stays_nan_stops_the_run_and_keeps_its_last_good_checkpoint(new_run, monkeypatch, capsys, steps):
    scale_losses(monkeypatch, factor := [1])
    before_micro_batch(monkeypatch, 6, lambda: factor.insert(0, math.nan))
    run = new_run(**{"train.steps": steps, "train.keep_checkpoints": 1, "train.valid_every": 100})
    assert re.search("the loss is nan.*saved at step 4", run.refusal(capsys))
    assert run.checkpoints() == [4] and not (run.output / "model").exists()
    assert run.values("loss")[-1] is None and len(run.values("loss")) < 100


def test_weights_that_the_last_step_ruined_are_neither_saved_nor_exported(new_run, capsys):
    run = new_run(**{"train.steps": 1, "engine.optimizer.lr": 1e30})
    assert "validation loss is not finite" in run.refusal(capsys)
    assert run.checkpoints() == [] and not (run.output / "model").exists()


def test_out_of_memory_says_what_to_change(new_run, monkeypatch, capsys, device):
    before_micro_batch(monkeypatch, 1, lambda: torch.empty(2**55, device=device))
    message = new_run().refusal(capsys)
    assert "train.micro_batch_size (now 8)" in message and "engine.gradient_checkpointing" in message


def test_a_run_gives_torch_its_settings_back(new_run, monkeypatch):
    seen, state = [], torch.get_rng_state()
    before_micro_batch(monkeypatch, 1, lambda: seen.append(torch.are_deterministic_algorithms_enabled()))
    new_run().finish()
    assert seen == [True] and not torch.are_deterministic_algorithms_enabled()
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(("rows", "most", "size"), [(8, 8, 1), (7, 2, 3), (2, 4, 3), (9, 1, 4), (256, 48, 2)])
def test_every_row_is_in_one_micro_batch_and_all_processes_have_as_many(rows, most, size):
    shares = [micro_batches(rows, most, rank, size) for rank in range(size)]
    assert [row for share in shares for part in share for row in part] == list(range(rows))
    assert len({len(share) for share in shares}) == 1
    assert all(len(part) <= most for share in shares for part in share)
    assert all(share[-1] or not any(share) for share in shares)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "recipe",
    [{}, {"engine.precision": "fp16", "model.next_sentence": True, "engine.gradient_checkpointing": True}],
)
def test_cuda_graphs_are_on_by_default_and_change_nothing(new_run, capsys, recipe):
    settings = {"engine.device": "cuda", "model.hidden_size": 128, "train.micro_batch_size": 3, **recipe}
    graphed = new_run("graphed", **settings).finish()
    assert "from CUDA graphs" in capsys.readouterr().out
    assert_same_run(graphed, new_run("eager", **settings).finish(**{"train.cuda_graph": False}))


@pytest.mark.gpu
@pytest.mark.parametrize("graph", [True, False])
def test_nothing_in_a_step_waits_for_the_gpu(new_run, monkeypatch, graph):
    step = Stepper._step

    def strictly(self, *arguments):
        torch.cuda.set_sync_debug_mode("error" if self.trainer.steps else "default")  # The first one captures.
        try:
            return step(self, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Stepper, "_step", strictly)
    run = new_run(**{"engine.device": "cuda", "model.next_sentence": True, "train.cuda_graph": graph}).finish()
    assert len(run.values("loss")) == 6


@pytest.mark.gpu
def test_a_run_that_overwrites_its_gradients_has_the_bits_of_one_that_clears_them(new_run, monkeypatch):
    settings = {"engine.device": "cuda", "engine.optimizer.name": "muon", "train.micro_batch_size": 64}
    plain = new_run("plain", **settings).finish()
    monkeypatch.setattr("bert_engine.runtime.optimizers.optimizer.LARGE_UPDATE", 1)
    assert_same_run(new_run(**settings).finish(), plain)

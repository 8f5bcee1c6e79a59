"""Every task and recipe takes the steps of one process in several. One launch serves all the runs of a group."""

import re
from types import SimpleNamespace

import pytest
import torch

from tests.tasks.answer.questions import asked
from tests.tasks.toys import TOPICS, Run, labelled, paired, save_model, tagged, write
from tests.training.forks import Forks
from tests.training.runs import NO_DROPOUT
from tests.training.runs import Run as Pretraining

pytestmark = pytest.mark.slow
ROWS = {"classify": labelled(78), "tag": tagged(78), "embed": paired(78, negatives=2)}
ROWS |= {"rerank": paired(78, negatives=3), "answer": asked(40)}
# With so large an epsilon Adam follows the gradient itself, so the weights show any error in it.
DESCENT = {"engine.optimizer.lr": 10, "engine.optimizer.eps": 1000, "engine.gradient_clipping": 0}
MUON = {"engine.optimizer.name": "muon", "engine.optimizer.lr": 1e-3}
# A task, its settings, and the tolerance. Batches of 77 end in one example, which leaves a process without any.
CASES = {
    "classify": ("classify", DESCENT, 1e-4),
    "tag": ("tag", DESCENT, 1e-4),
    "embed": ("embed", DESCENT, 1e-4),
    "rerank": ("rerank", DESCENT, 1e-4),
    "answer": ("answer", DESCENT, 1e-4),
    "teacher": ("classify", DESCENT, 1e-4),
    "masked_lm": ("masked_lm", DESCENT | {"train.batch_size": 7}, 1e-4),
    "lora": ("classify", DESCENT | {"model.lora.rank": 4}, 1e-4),
    "weights": (
        "classify",
        DESCENT | {"task.class_weights": "[1,5,2]", "task.long_texts": "windows", "data.seq_length": 7},
        1e-4,
    ),
    "lamb": ("tag", {"engine.optimizer.name": "lamb", "engine.optimizer.eps": 1e-3}, 1e-4),
    # The rest round to 16 bits or fewer, in a way that depends on how the rows are cut.
    "muon": ("masked_lm", MUON, 1e-2),
    "Qwen3": ("classify", MUON | {"engine.precision": "bf16", "engine.optimizer.lr": 1e-4}, 2e-2),
    "bf16": ("tag", DESCENT | {"engine.precision": "bf16", "train.keep_best": True, "model.lora.rank": 4}, 1e-2),
    "fp16": ("classify", DESCENT | {"engine.precision": "fp16"}, 1e-2),
    "fp8": ("masked_lm", DESCENT | {"engine.precision": "fp8"}, 1e-2),
}


@pytest.fixture(scope="module", params=["cpu-3", pytest.param("cuda-2", marks=pytest.mark.gpu)])
def runs(request, corpus, tmp_path_factory):
    device, size = request.param.split("-")
    folder = tmp_path_factory.mktemp("runs")
    bert, qwen3 = save_model(folder / "bert"), save_model(folder / "qwen3", "Qwen3", "ForCausalLM")
    teacher = save_model(folder / "teacher", head="ForSequenceClassification", labels=list(TOPICS))
    usual = NO_DROPOUT | {"engine.device": device, "engine.precision": "fp32", "train.keep_best": False}

    def make(case, way, **more):
        task, settings, _ = CASES[case]
        output, settings = folder / f"{case}-{way}", usual | settings | more
        if task == "masked_lm":
            return Pretraining(corpus, output, settings)
        train, valid = (write(folder / f"{task}-{step}.jsonl", ROWS[task][::step]) for step in (1, 6))
        sizes = {"train.batch_size": 77, "train.epochs": 2, "data.valid": valid}
        settings |= {"task.teacher": teacher} if case == "teacher" else {}
        return Run(task, qwen3 if case == "Qwen3" else bert, train, output, sizes | settings)

    several = {
        (case, shard): make(case, shard, **{"engine.shard": shard, "train.micro_batch_size": 9})
        for case in CASES
        for shard in (False, True)
    }
    with Forks.in_turn([run.arguments() for run in several.values()], log := folder / "log", int(size)) as group:
        assert group.wait(180 if device == "cuda" else 600) == 0, log.read_text()
    return SimpleNamespace(several=several, alone=lambda case: make(case, "alone"), log=log.read_text(), device=device)


@pytest.mark.parametrize("case", CASES)
def test_several_processes_sharded_or_not_give_the_losses_and_gradients_of_one(runs, case):
    alone, tolerance = runs.alone(case).finish(), CASES[case][2]
    for run in (runs.several[case, False], runs.several[case, True]):
        for key in ("loss", "gradient_norm", "valid_loss", "skipped_steps"):
            assert run.values(key) and run.values(key) == pytest.approx(alone.values(key), rel=tolerance)
        torch.testing.assert_close(run.weights(), alone.weights(), atol=tolerance / 10, rtol=tolerance)


@pytest.mark.parametrize("case", ["bf16", "fp16", "fp8"])
def test_the_model_has_all_the_bits_of_sharded_fp32_weights(runs, case):
    """Without clipping, the order in which the norm is summed changes nothing."""
    torch.testing.assert_close(runs.several[case, True].weights(), runs.several[case, False].weights(), rtol=0, atol=0)


def test_only_the_first_process_tokenizes(runs):
    fine_tunings = [case for case, (task, *_) in CASES.items() if task != "masked_lm"]
    assert re.findall(r"Process (\d) reads the examples", runs.log) == ["0"] * 2 * len(fine_tunings)


def test_the_runs_say_how_they_train(runs):
    assert runs.log.count("processes that shard the optimizer") == len(CASES)
    assert runs.log.count("from CUDA graphs") == (2 * len(CASES) if runs.device == "cuda" else 0)

"""DeBERTa and Qwen3 in every task, from the command to the libraries that load `model/`."""

import pytest
import torch
import transformers

import bert_engine
from bert_engine.training.datasets import sizing
from bert_engine.training.steps import Stepper
from tests.tasks.search.toys import cross_encoder, with_negatives
from tests.tasks.toys import labelled, paired, tagged
from tests.training.runs import assert_same_run

FAMILIES = pytest.mark.parametrize("family", ["DebertaV2", "Qwen3"])
ROWS = {"classify": labelled(45), "tag": tagged(45), "embed": paired(45, negatives=1), "rerank": with_negatives(45)}
TEXTS = [row["text"] for row in labelled(9, seed=1)]
# Heads that the GPU's own kernels take.
WIDE = {"DebertaV2": {"hidden_size": 128}, "Qwen3": {"hidden_size": 128, "head_dim": 128}}


class Killed(BaseException):
    pass


def source_of(model_of, family, **fields):
    return model_of(family, "ForCausalLM" if family == "Qwen3" else "Model", **fields)


def loaded(folder):
    return bert_engine.load(folder, {"engine.device": "cpu"})


@FAMILIES
@pytest.mark.parametrize("lora", [{}, {"model.lora.rank": 4}], ids=["whole", "lora"])
def test_a_classifier_answers_as_the_pipeline(new_run, model_of, family, lora):
    run = new_run("classify", ROWS["classify"], model=source_of(model_of, family), **lora).finish()
    theirs = transformers.pipeline("text-classification", str(run.model), device="cpu")(TEXTS, batch_size=4)
    for folder in [run.model, *[run.output / "adapter"] * bool(lora)]:
        ours = loaded(folder).predict(TEXTS)
        assert [one["label"] for one in ours] == [one["label"] for one in theirs]
        assert [one["score"] for one in ours] == pytest.approx([one["score"] for one in theirs], abs=1e-4)


@FAMILIES
def test_a_tagger_learns_and_loads_in_transformers(new_run, model_of, family):
    run = new_run("tag", ROWS["tag"], model=source_of(model_of, family), **{"train.epochs": 6}).finish()
    assert run.values("loss")[-1] < 0.8 * run.values("loss")[0]
    _, found = transformers.AutoModelForTokenClassification.from_pretrained(run.model, output_loading_info=True)
    assert not any(found.values())


@FAMILIES
def test_an_embedder_gives_the_vectors_of_sentence_transformers(new_run, model_of, family):
    from sentence_transformers import SentenceTransformer

    run = new_run("embed", ROWS["embed"], model=source_of(model_of, family), **{"model.lora.rank": 4}).finish()
    theirs = SentenceTransformer(str(run.model), device="cpu")
    assert theirs[1].pooling_mode == ("lasttoken" if family == "Qwen3" else "mean")
    assert loaded(run.model).encode(TEXTS) == pytest.approx(theirs.encode(TEXTS), abs=1e-4)


@FAMILIES
def test_a_reranker_gives_the_scores_of_cross_encoder(new_run, model_of, family):
    run = new_run("rerank", ROWS["rerank"], model=model_of(family, "Model")).finish()
    pairs = list(zip(TEXTS, reversed(TEXTS), strict=True))
    ours = [one["score"] for one in loaded(run.model).predict(pairs)]
    assert ours == pytest.approx(cross_encoder(run.model).predict(pairs), abs=1e-4)


@FAMILIES
@pytest.mark.parametrize("task", ROWS)
def test_a_run_that_was_broken_off_ends_as_the_unbroken_one(new_run, model_of, monkeypatch, device, family, task):
    model = source_of(model_of, family, dropout=0.1, **WIDE[family] if device == "cuda" else {})
    settings = {"train.epochs": 2, "train.batch_size": 12, "train.micro_batch_size": 7, "train.checkpoint_every": 2}
    settings |= {"engine.device": device, "engine.optimizer.lr": 1e-3}
    unbroken, run = (new_run(task, ROWS[task], name, model=model, **settings) for name in "ab")

    def learn(stepper, *arguments, original=Stepper.learn, **options):
        if stepper.trainer.steps == 5:
            raise Killed
        return original(stepper, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Stepper, "learn", learn)
        run.finish()
    assert_same_run(run.finish(), unbroken.finish())


@pytest.mark.gpu
@FAMILIES
@pytest.mark.parametrize("task", ROWS)
def test_a_gpu_follows_the_cpu_in_bf16(new_run, model_of, family, task):
    model = source_of(model_of, family, **WIDE[family])
    settings = {"train.epochs": 2, "train.batch_size": 12, "engine.optimizer.lr": 1e-4}
    on_gpu, on_cpu = (
        new_run(task, ROWS[task], device, model=model, **settings, **{"engine.device": device}).finish()
        for device in ("cuda", "cpu")
    )
    assert on_gpu.values("loss") == pytest.approx(on_cpu.values("loss"), rel=0.1, abs=0.05)


def test_a_decoder_takes_as_many_examples_as_fit_and_learns_the_same(new_run, model_of, monkeypatch):
    model, sizes, learn = model_of("Qwen3", "Model"), [], Stepper.learn
    whole = new_run("embed", name="whole", model=model).finish()
    monkeypatch.setattr(sizing, "_BYTES_ON_A_CPU", 600_000)
    monkeypatch.setattr(Stepper, "learn", lambda *given, **named: sizes.append(1) or learn(*given, **named))
    cut = new_run("embed", name="cut", model=model).finish()
    assert len(sizes) > 2 * len(cut.values("loss"))
    torch.testing.assert_close(cut.values("loss"), whole.values("loss"), rtol=1e-3, atol=0)

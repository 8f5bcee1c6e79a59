"""ONNX Runtime beside `predict`, on batches of other sizes than the traced one."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import bert_engine
from bert_engine.cli import main
from bert_engine.inference.onnx_graph import _pool
from bert_engine.models.huggingface.sentence_modules import POOLING_KEYS
from bert_engine.tasks.search.head import SentenceHead
from bert_engine.tasks.search.recipe import Recipe
from tests.tasks.conftest import model_of  # noqa: F401
from tests.tasks.toys import Run, labelled, paired, refusal, tagged, write
from tests.training.runs import WORDS

onnxruntime = pytest.importorskip("onnxruntime")
TEXTS = ["ba", " ".join(WORDS[:14]), "ko la mi", " ".join(WORDS[20:26])]
ROWS = {"classify": labelled(30), "tag": tagged(20), "embed": paired(20), "rerank": paired(20, negatives=2)}


def serve(folder, *texts):
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    encoded = transformers.AutoTokenizer.from_pretrained(folder)(*texts, padding=True, return_tensors="np")
    outputs = session.run(None, dict(encoded))
    return {one.name: torch.tensor(output) for one, output in zip(session.get_outputs(), outputs, strict=True)}, encoded


@pytest.mark.slow
@pytest.mark.parametrize(("task", "family"), [*zip(ROWS, ["ModernBert", "Bert"] * 2, strict=True), ("rerank", "Qwen3")])
def test_onnx_runtime_gives_the_results_of_predict(model_of, tmp_path, capsys, task, family):  # noqa: F811
    rows = [row for row in ROWS[task] if row.get("negatives", True)]
    source = model_of(family, "ForCausalLM") if family == "Qwen3" else model_of(family)
    run = Run(task, source, write(tmp_path / "a.jsonl", rows), tmp_path / "run", {"train.steps": 2}).finish()
    assert main(["export", str(run.output), "--format", "onnx"]) == 0
    folder = Path(capsys.readouterr().out.splitlines()[-1])
    model = bert_engine.load(run.output, {"engine.device": "cpu"})
    assert str(Path(torch.__file__).parent).encode() not in (folder / "model.onnx").read_bytes()
    for texts in (TEXTS, TEXTS[1:2]):
        outputs, encoded = serve(folder, *([["ba be"] * len(texts)] if task == "rerank" else []), texts)
        if task == "classify":
            ours, theirs = [list(one["probabilities"].values()) for one in model.predict(texts)], outputs["logits"]
            theirs = theirs.softmax(1)
        elif task == "embed":
            ours, theirs = model.encode(texts), outputs["sentence_embedding"]
        elif task == "rerank":
            ours, theirs = [[one["score"]] for one in model.predict([("ba be", t) for t in texts])], outputs["scores"]
        else:
            examples = model.task.prepare([[text] for text in texts])
            ours = model.task.pack(examples, range(len(texts))).through(model.predictor.model).detach()
            theirs = outputs["logits"][torch.tensor(encoded["attention_mask"]).bool()]
        np.testing.assert_allclose(theirs, ours, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Bert", "ModernBert"])
def test_the_folder_of_a_model_that_answers_exports_with_its_logits(model_of, tmp_path, family):  # noqa: F811
    folder = shutil.copytree(model_of(family, "ForQuestionAnswering"), tmp_path / "model")
    assert main(["export", str(folder), "--format", "onnx"]) == 0
    model, questions = bert_engine.load(folder, {"engine.device": "cpu"}), ["ba be"] * len(TEXTS)
    outputs, encoded = serve(folder / "onnx", questions, TEXTS)
    theirs = torch.stack(list(outputs.values()), 2)[torch.tensor(encoded["attention_mask"]).bool()]
    ours = model.outputs(model.task.prepare(list(zip(questions, TEXTS, strict=True))))
    torch.testing.assert_close(theirs, ours, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_masked_lm_exports_again_in_place_and_spares_other_folders(new_run, capsys, corpus):
    run = new_run().finish()
    assert "is not empty" in refusal(capsys, "export", run.output, "--format", "onnx", "--output", corpus)
    for steps in (6, 7):
        assert main(["export", str(run.finish(**{"train.steps": steps}).output), "--format", "onnx"]) == 0
    outputs, encoded = serve(run.output / "onnx", TEXTS)
    model = transformers.AutoModelForMaskedLM.from_pretrained(run.output / "model")
    torch.testing.assert_close(outputs["logits"], model(**encoded.convert_to_tensors("pt")).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("mode", POOLING_KEYS)
@pytest.mark.parametrize("skipped", [None, torch.tensor([2, 1])])
def test_a_padded_batch_is_pooled_as_a_packed_one(mode, skipped):
    states, mask = torch.randn(2, 5, 4), torch.tensor([[1, 1, 1, 1, 0], [0, 0, 1, 1, 1]])
    batch = {"cu_seqlens": torch.tensor([0, 4, 7]).int(), "position_ids": torch.tensor([0, 1, 2, 3, 0, 1, 2])}
    head = SentenceHead(Recipe(pooling=(mode,), pools_prompt=skipped is None))
    torch.testing.assert_close(
        _pool(mode, states, mask, skipped), head(states[mask.bool()], batch | {"skipped": skipped})
    )


def test_what_was_edited_in_a_model_is_exported_and_an_edited_card_stays(model_of, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr("bert_engine.training.onnx_export._write_graph", lambda _, path, __: path.touch())
    file = write(tmp_path / "a.jsonl", ROWS["classify"])
    run = Run("classify", model_of("Bert"), file, tmp_path / "run", {"train.steps": 1}).finish()
    config, served = run.model / "config.json", run.output / "onnx"
    config.write_text(config.read_text().replace("sport", "games"))
    assert main(["export", str(run.output), "--format", "onnx"]) == 0
    assert "games" in (served / "config.json").read_text()
    (served / "README.md").write_text("mine")
    assert main(["export", str(run.output), "--format", "onnx"]) == 0
    assert (served / "README.md").read_text() == "mine"

import json

import numpy as np
import pytest
import torch
import transformers

import bert_engine
from benchmarks import answering_peer as peer
from bert_engine.cli import main
from bert_engine.data.examples.holdout import connect
from bert_engine.data.examples.packing import Buckets
from bert_engine.metrics.answers import score_answers
from bert_engine.models.huggingface.pretrained import Pretrained
from bert_engine.support.errors import UserError
from tests.tasks.answer.questions import asked, nested
from tests.tasks.toys import LIMIT, WORDS, evaluate, predict, read, task_of, wordpiece, write

STRIDE = 13
HEAD = "ForQuestionAnswering"


def theirs_of(folder):
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(folder, output_loading_info=True)
    assert not any(model[1].values())
    return model[0], transformers.AutoTokenizer.from_pretrained(folder)


def pairs(rows):
    return [(row["question"], row["context"]) for row in rows]


@pytest.mark.parametrize(
    "family", ["Bert", "DistilBert", "Roberta", "XLMRoberta", "ModernBert", "Electra", "DebertaV2"]
)
def test_windows_targets_loss_and_answers_are_those_of_transformers(model_of, tmp_path, family):
    folder, rows = model_of(family, HEAD), asked(12, without=0.3)
    (model, tokenizer), task = theirs_of(folder), task_of("answer", folder)
    examples = read(task, write(tmp_path / "a.jsonl", rows))
    windows = [window["inputs"] for window in peer.windows_of(tokenizer, rows, LIMIT, STRIDE)]
    assert [examples["ids"][row].tolist() for row in range(examples.count)] == [one["input_ids"] for one in windows]
    targets = [one[f"{end}_positions"] for one in windows for end in ("start", "end")]
    assert examples["targets"].values.tolist() == targets and examples.count > len(rows)

    losses = [model.eval()(**{key: torch.tensor([value]) for key, value in one.items()}).loss for one in windows]
    expected = torch.stack(losses).mean().item()
    with_filler = task.pack_for_loss(examples, Buckets(examples, examples.count + 3, LIMIT)(examples))
    assert task.loss(Pretrained.find(folder).load("answer"), with_filler).item() == pytest.approx(expected, abs=1e-5)
    for abstains in (False, True):
        ours = bert_engine.load(folder, {"engine.device": "cpu", "task.unanswerable": abstains})
        found, answers = ours.predict(pairs(rows)), peer.answer(model, tokenizer, rows, LIMIT, STRIDE, abstains)
        assert [one["answer"] for one in found] == answers
        assert [row["context"][one["start"] : one["end"]] for row, one in zip(rows, found, strict=True)] == answers
        assert ours.evaluate(rows)["loss"] == pytest.approx(expected, abs=1e-5)


def test_the_score_is_the_probability_of_the_start_times_that_of_the_end(model_of):
    folder, texts = model_of("Bert", HEAD), ("ba", "be bi bo")
    (model, tokenizer), [ours] = theirs_of(folder), bert_engine.load(folder, {"engine.device": "cpu"}).predict([texts])
    output = model.eval()(**tokenizer(*texts, return_tensors="pt"))
    starts, ends = (logits[0, [0, 3, 4, 5]].softmax(0)[1:] for logits in (output.start_logits, output.end_logits))
    assert ours["score"] == pytest.approx(starts.outer(ends).triu().max().item(), abs=1e-6)


def test_a_family_that_is_not_ours_answers_through_transformers(tmp_path):
    tokenizer, rows = wordpiece(), asked(6)
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.AlbertConfig(vocab_size=len(tokenizer), max_position_embeddings=LIMIT, **sizes)
    transformers.AlbertForQuestionAnswering(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    found = bert_engine.load(tmp_path, {"engine.device": "cpu"}).predict(pairs(rows))
    assert [one["answer"] for one in found] == peer.answer(*theirs_of(tmp_path), rows, LIMIT, STRIDE)


def test_each_row_gets_a_result_and_a_single_text_is_refused(model_of):
    model = bert_engine.load(model_of("Bert", HEAD), {"engine.device": "cpu", "task.max_answer_length": 1})
    found = model.predict([("ba", ""), ("", "be bi"), ("ba", " ")])
    assert [len(one["answer"]) for one in found] == [0, 2, 0] and model.predict([("ba", "")]) == found[:1]
    with pytest.raises(UserError, match="a tuple of a question and its context"):
        model.predict(["ba"])


def test_a_run_learns_to_answer_and_to_abstain_and_its_model_does_so_anywhere(new_run, tmp_path, capsys, device):
    settings = {"train.epochs": 8, "data.seq_length": LIMIT, "engine.device": device.type, "train.log_every": 50}
    run = new_run("answer", asked(400, words=(3, 50), without=0.3), **settings)
    run.finish()
    rows = asked(60, seed=1, words=(3, 50), without=0.3)
    (test := tmp_path / "test.json").write_text(json.dumps(nested(rows)))
    metrics, found = evaluate(capsys, run.model, test), predict(run.model, test, "data.keep_columns=[id]")
    answers = [one["answer"] for one in found]
    assert [one["id"] for one in found] == [row["id"] for row in rows] and "" in answers
    assert score_answers(answers, [row["answers"]["text"] for row in rows]).metrics.items() <= metrics.items()
    assert metrics["f1"] > 0.8
    assert answers == peer.answer(*theirs_of(run.model), rows, LIMIT, STRIDE, may_abstain=True)


def test_the_questions_on_one_context_stay_on_one_side_of_a_split(bert, tmp_path):
    rows = [row | {"question": question} for row in asked(10) for question in ("ba", "be")]
    task = task_of("answer", bert)
    examples = read(task, write(tmp_path / "a.jsonl", rows))
    groups, contexts = connect(task.groups(examples)), examples["question"].values // 2
    assert len(set(zip(groups, contexts, strict=True))) == len(np.unique(groups)) == 10


def test_a_model_may_give_answers_as_long_as_those_it_learned(new_run, model_of, tmp_path, capsys):
    answer = " ".join(["ko", *["be"] * 38, "la"])
    rows = [
        {"question": word, "context": f"{'bi ' * (n % 5)}{answer} bi", "answer": answer} for n, word in enumerate(WORDS)
    ]
    source, settings = model_of("Bert", max_position_embeddings=64), {"train.steps": 30, "data.seq_length": 64}
    run = new_run("answer", rows, model=source, **settings).finish()
    assert predict(run.model, file := write(tmp_path / "a.jsonl", rows[:1]))[0]["answer"] == answer
    assert main(["evaluate", str(run.model), str(file), "task.max_answer_length=30", "engine.device=cpu"]) == 0
    assert "fewer than the answer of 1 of the questions" in "".join(capsys.readouterr())

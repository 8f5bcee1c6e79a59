import json

import pandas as pd
import pytest

from bert_engine.support.errors import UserError
from tests.tasks.answer.questions import asked, nested
from tests.tasks.toys import read, said, task_of, write

CONTEXT = "ba be ba bi"


def taught(task, examples):
    """The tokens between each window's targets."""
    pairs = enumerate(examples["targets"].values.reshape(-1, 2))
    return [task.tokenizer.decode(examples["ids"][row][start : end + 1].tolist()) for row, (start, end) in pairs]


def test_every_form_gives_the_same_examples(bert, tmp_path):
    rows = asked(20, without=0.3)
    write(tmp_path / "hub.jsonl", rows)
    (tmp_path / "squad.json").write_text(json.dumps(nested(rows)))
    (tmp_path / "indented.json").write_text(json.dumps(nested(rows), indent=2))
    write(tmp_path / "paragraphs.jsonl", nested(rows)["data"][0]["paragraphs"])
    write(tmp_path / "python.csv", rows)
    pd.DataFrame(rows).to_parquet(tmp_path / "hub.parquet")
    pd.read_parquet(tmp_path / "hub.parquet").to_csv(tmp_path / "arrays.csv")
    plain = [{key: "".join(map(str, row["answers"][key])) for key in row["answers"]} | row for row in rows]
    names = {"Question": "question", "passage": "context", "answer": "text", "answer_start": "answer_start"}
    write(tmp_path / "plain.csv", [{name: row[key] for name, key in names.items()} for row in plain])
    digests = {path.name: read(task_of("answer", bert), path).digest() for path in tmp_path.iterdir()}
    assert digests == dict.fromkeys(digests, digests["hub.jsonl"]) and "array(" in (tmp_path / "arrays.csv").read_text()


@pytest.mark.parametrize(
    ("context", "answers", "places", "note"),
    [
        (CONTEXT, {"text": ["ba"], "answer_start": [6]}, [5, 5], ""),
        (CONTEXT, {"text": [" ba bi "], "answer_start": [5]}, [5, 6], ""),
        ("😀😀😀😀😀😀 ba be ba", [{"text": "ba", "answer_start": 13}], [6, 6], ""),  # Characters count where they fit.
        ("😀😀😀 ba be ba", [{"text": "ba", "answer_start": 13}], [6, 6], ""),  # UTF-16 units count otherwise.
        (CONTEXT, {"text": ["ba"], "answer_start": [5]}, [5, 5], "not at its answer_start"),
        (CONTEXT, "ba", [3, 3], "in its context twice"),
        ("bebi be bo", "be", [5, 5], ""),
        (CONTEXT, ["bo", "be"], [4, 4], ""),
        ("ba [be] bi", "[be]", [4, 6], ""),
    ],
)
def test_an_answer_is_found_by_its_own_text(bert, tmp_path, context, answers, places, note):
    task = task_of("answer", bert)
    examples = read(task, write(tmp_path / "a.jsonl", [{"question": "ba", "context": context, "answers": answers}]))
    assert examples["targets"].values.tolist() == places
    assert note in said(task) and ("such in all" in said(task)) == bool(note)


def test_rows_that_teach_nothing_are_counted_and_an_answer_outside_its_context_is_still_scored(bert, tmp_path):
    cells = [("ba", CONTEXT, "be"), ("ba", CONTEXT, "bo"), ("ba", CONTEXT, None), ("", CONTEXT, "be"), ("ba", " ", "")]
    path = write(
        tmp_path / "a.jsonl", [dict(zip(("question", "context", "answers"), one, strict=True)) for one in cells]
    )
    task = task_of("answer", bert)
    assert read(task, path).count == 1 and read(task, path).count == 2
    for reason in ("line 2: left out, as its answer is not in", "line 3: left out, as its answer is null", "(2 such"):
        assert reason in said(task)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "ba", "context": CONTEXT}, "no column 'answers'"),
        ({"question": "ba", "answers": "ba"}, "no column 'context'.*data.pair_column"),
        ({"question": "ba", "context": CONTEXT, "answers": {"span": [0, 2]}}, "line 1: an answer must have 'text'"),
        ({"question": "ba", "context": CONTEXT, "answers": []}, "no question with an answer"),
        ({"question": "ba", "context": "ba " * 400_000, "answers": "ba"}, "line 1: a context may have 1,000,000"),
        ({"context": CONTEXT, "qas": "ba"}, "'qas' must be a list of objects"),
    ],
)
def test_a_fault_is_named(bert, tmp_path, row, message):
    with pytest.raises(UserError, match=message):
        read(task_of("answer", bert), write(tmp_path / "a.jsonl", [row]))


def test_a_window_that_lacks_any_of_the_answer_has_none(bert, tmp_path):
    task = task_of("answer", bert, **{"data.seq_length": 10, "task.stride": 2})
    context = "ba ba ba ba ba be bi ba ba ba ba"  # The windows have 6 words, and start at every fourth.
    rows = [{"question": "ba", "context": context, "answers": answer} for answer in ("be bi", "be", context)]
    found = taught(task, read(task, write(tmp_path / "a.jsonl", rows)))
    assert found == ["[CLS]", "be bi", "[CLS]", "be", "be", "[CLS]", *["[CLS]"] * 3]
    assert "No window holds the whole answer of 1 of them" in said(task)


def test_a_question_longer_than_the_row_is_cut_and_counted(bert, tmp_path):
    task, rows = task_of("answer", bert), [{"question": "ba " * 99, "context": "ba " * 30 + "be", "answers": "be"}]
    examples = read(task, write(tmp_path / "a.jsonl", rows))
    assert examples["lengths"].values.max() == 40 and taught(task, examples)[-1] == "be"
    assert "1 question was cut" in said(task)


def test_a_typed_special_token_stays_text_in_a_context(bert, tmp_path):
    task, rows = task_of("answer", bert), [{"question": "ba", "context": "ba [SEP] be", "answers": "be"}]
    examples = read(task, write(tmp_path / "a.jsonl", rows))
    assert (examples["ids"].values == task.tokenizer.special.sep).sum() == 2 and taught(task, examples) == ["be"]

"""Spans of characters, as labelling tools export them."""

import json

import pytest

from bert_engine.support.errors import UserError
from tests.tasks.toys import evaluate, predict, read, said, tagged, task_of, write

TEXT, SPANS = "ba be, bi 😀 bo da", [(0, 5, "X"), (12, 14, "Y")]
IN_UTF16 = [(0, 5, "X"), (13, 15, "Y")]
STUDIO = [
    {"start": s, "end": e, "text": t, "labels": [k]} for (s, e, k), t in zip(IN_UTF16, ["ba be", "bo"], strict=True)
]


def tags_of(task, examples):
    return [task.scheme.names[one] for one in examples["targets"].values]


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("a.jsonl", {"id": 1, "text": TEXT, "label": SPANS}),
        ("a.csv", {"text": TEXT, "label": json.dumps(SPANS)}),
        ("a.jsonl", {"text": TEXT, "label": {"entities": SPANS}}),
        ("a.csv", {"text": TEXT, "annotations": repr({"entities": SPANS})}),
        ("a.jsonl", {"text": TEXT, "label": IN_UTF16}),
        ("a.jsonl", {"text": TEXT, "label": [(0, 5, "X"), (11, 15, "Y")]}),
        (
            "a.jsonl",
            {"text": TEXT, "entities": [{"start_offset": s, "end_offset": e, "label": k} for s, e, k in SPANS]},
        ),
        (
            "a.jsonl",
            {"text": TEXT, "tokens": [{"id": 0}], "spans": [{"start": s, "end": e, "label": k} for s, e, k in SPANS]},
        ),
        ("a.json", {"text": TEXT, "label": STUDIO}),
        ("a.json", {"data": {"text": TEXT}, "annotations": [{"result": [{"value": value} for value in STUDIO]}]}),
    ],
)
def test_each_tools_export_gives_the_same_tags(bert, tmp_path, name, row):
    task, path = task_of("tag", bert), tmp_path / name
    examples = read(task, path, json.dumps([row])) if name == "a.json" else read(task, write(path, [row]))
    assert tags_of(task, examples) == ["B-X", "I-X", "O", "O", "O", "B-Y", "O"]
    assert examples["entities"].values[:, :2].tolist() == [[0, 5], [12, 14]]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize("emoji", [1, 2])
def test_line_breaks_count_as_the_files_tool_counted_them(bert, tmp_path, name, width, emoji):
    start = 5 + emoji + 2 * width
    row = {"text": "ba\r\nbe 😀\r\nbi bo.", "label": json.dumps([(start, start + 5, "X")])}
    task = task_of("tag", bert)
    assert tags_of(task, read(task, write(tmp_path / name, [row]))) == ["O", "O", "O", "B-X", "I-X", "O"]


def test_one_row_that_another_counting_fits_by_chance_is_not_converted(bert, tmp_path):
    rows = [{"text": "😀 ba bebi", "label": [(2, 4, "X")]}] * 3 + [{"text": "😀 bebi", "label": [(3, 6, "X")]}]
    examples = read(task_of("tag", bert), write(tmp_path / "a.jsonl", rows))
    assert examples["entities"].values[-1, :2].tolist() == [3, 6]


@pytest.mark.parametrize("spans", [[(0, 1, "X"), (3, 4, "X")], [(0, 1, "X"), (1, 2, "X")]])
def test_offsets_of_another_kind_are_refused(bert, tmp_path, spans):
    with pytest.raises(UserError, match="offsets must count characters"):
        read(task_of("tag", bert), write(tmp_path / "a.jsonl", [{"text": "ba be", "label": spans}] * 20))


def test_a_rejected_span_is_no_entity(bert, tmp_path):
    spans = [{"start": at, "end": at + 2, "label": "X", "answer": one} for at, one in ((0, "reject"), (3, "accept"))]
    task = task_of("tag", bert)
    assert tags_of(task, read(task, write(tmp_path / "a.jsonl", [{"text": "ba be", "spans": spans}]))) == ["O", "B-X"]


def test_rejected_rows_and_spans_that_cannot_be_learned_are_counted(bert, tmp_path):
    spans = [[], [(0, 2)], [(0, 5), (3, 5)], [(0, 1)], *[[(0, 2)]] * 60]
    rows = [{"text": "ba be", "spans": [{"start": s, "end": e, "label": "X"} for s, e in some]} for some in spans]
    rows = [row | {"answer": "reject" if number == 1 else "accept"} for number, row in enumerate(rows)]
    task = task_of("tag", bert)
    assert tags_of(task, read(task, write(tmp_path / "a.jsonl", rows)))[:6] == ["O", "O", "B-X", "I-X", "B-X", "O"]
    for line in ("2: left out, as its answer is reject", "3: a span overlaps", "4: a span begins or ends inside"):
        assert f"a.jsonl, line {line}" in said(task)


@pytest.mark.parametrize(("end", "splitting", "tags"), [(2, "text", "B-X O O"), (5, "tokens", "B-X I-X I-X O")])
def test_words_are_split_where_spans_end(bert, tmp_path, end, splitting, tags):
    task = task_of("tag", bert)
    examples = read(task, write(tmp_path / "a.jsonl", [{"text": "ba.bebi", "label": [(0, end, "X")]}]))
    assert (task.learned_keys()["task.splitting"], tags_of(task, examples)) == (splitting, tags.split())


@pytest.mark.parametrize(
    "span", [(3, 9, "X"), (2, 1, "X"), (0, 2), {"start": 0, "end": 2, "labels": ["X"], "text": "be"}]
)
def test_a_span_that_does_not_fit_is_refused_by_its_line(bert, tmp_path, span):
    rows = [{"text": "ba be", "label": [(0, 2, "X")]}, {"text": "ba be", "label": [span]}]
    with pytest.raises(UserError, match=r"a\.jsonl, line 2: (the|a) span"):
        read(task_of("tag", bert), write(tmp_path / "a.jsonl", rows))


def as_spans(row):
    text, spans = "", []
    for word, tag in zip(row["tokens"], row["ner_tags"], strict=True):
        spans += [[len(text), 0, tag[2:]]] * (tag[0] == "B")
        text += word + " "
        if tag != "O":
            spans[-1][1] = len(text) - 1
    return {"text": text, "label": spans}


@pytest.mark.parametrize("family", ["Bert", "Roberta"])
def test_evaluate_gives_the_f1_of_what_predict_writes(new_run, model_of, tmp_path, capsys, family):
    settings = {"train.epochs": 8, "data.seq_length": 12}
    run = new_run("tag", list(map(as_spans, tagged(120))), model=model_of(family), **settings).finish()
    test = list(map(as_spans, tagged(40, seed=1)))
    for row in test[::4]:
        row["label"].append([1, 2, "art"])
    file = write(tmp_path / "test.jsonl", test)
    actual = {(at, *span) for at, row in enumerate(test) for span in row["label"]}
    answers = enumerate(predict(run.model, file))
    found = {(at, one["start"], one["end"], one["label"]) for at, answer in answers for one in answer["entities"]}
    assert (
        0.6
        < evaluate(capsys, run.model, file)["f1"]
        == pytest.approx(2 * len(actual & found) / (len(actual) + len(found)))
    )

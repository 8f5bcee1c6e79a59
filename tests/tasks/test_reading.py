"""In every task, a column and a key are used, named as unused, or refused."""

import pytest

import bert_engine
from bert_engine.support.errors import UserError
from tests.tasks.toys import labelled, read, remedies, said, task_of, write


def test_the_columns_are_named_also_one_that_only_a_late_row_has(bert, tmp_path):
    task, rows = task_of("classify", bert), labelled(300)
    read(task, write(tmp_path / "a.jsonl", [*rows[:-1], rows[-1] | {"source": "web"}]))
    assert "using 'text' (data.text_column), 'label' (data.label_column); not using 'source'" in said(task)


@pytest.mark.parametrize(("first", "second"), [("premise", "hypothesis"), ("Title1", "Title2"), ("text_a", "text_b")])
def test_a_second_text_is_used_or_refused_and_both_remedies_work(bert, tmp_path, first, second):
    file, settings = (
        write(tmp_path / "a.csv", [{first: "ba", second: "be", "label": n} for n in "01"]),
        {"data.text_column": first},
    )
    with pytest.raises(UserError, match=f"the column '{second}' would go unused") as refusal:
        read(task_of("classify", bert, **settings), file)
    tasks = [task_of("classify", bert, **settings, **remedy) for remedy in remedies(refusal.value)]
    assert [task.tokenizer.decode(read(task, file)["ids"][0]) for task in tasks] == [
        "[CLS] ba [SEP] be [SEP]",
        "[CLS] ba [SEP]",
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.ignore_columns": ["nothing"]}, "names nothing, which data.train does not have"),
        ({"data.ignore_columns": ["label"]}, "which data.label_column needs"),
        ({"data.text_column": ["text", "label"]}, "which is the label"),
        ({"data.weight_column": "text"}, "line 2: the weight must be a number"),
    ],
)
def test_a_key_that_names_the_wrong_column_is_refused(bert, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        read(task_of("classify", bert, **settings), write(tmp_path / "a.csv", labelled(6)))


@pytest.mark.parametrize(
    ("task", "key", "value"),
    [
        ("classify", "task.threshold", 0.3),
        ("classify", "data.mask_ratio", 0.3),
        ("classify", "data.sentence_column", "id"),
        ("tag", "data.pair_column", "text"),
        ("tag", "data.skip_labels", "[O]"),
        ("embed", "data.vocab_size", 100),
    ],
)
def test_a_key_without_effect_is_refused(new_run, capsys, task, key, value):
    run = new_run(task, **{key: value})
    assert f"{key} has no effect" in run.refusal(capsys) and not run.output.exists()


def test_a_key_for_another_kind_of_label_is_refused_in_a_run_and_for_a_model(new_run, model_of, capsys):
    assert "task.separator has no effect" in new_run(
        "classify", **{"task.kind": "single", "task.separator": ";"}
    ).refusal(capsys)
    with pytest.raises(UserError, match=r"task\.threshold has no effect"):
        bert_engine.load(model_of("Bert", "ForSequenceClassification", ("a", "b", "c")), {"task.threshold": 0.3})


def test_a_column_of_groups_that_is_empty_is_refused(bert, tmp_path):
    file = write(tmp_path / "a.csv", [row | {"user": ""} for row in labelled(9)])
    with pytest.raises(UserError, match="empty in every row"):
        read(task_of("classify", bert, **{"data.group_column": "user"}), file)


@pytest.mark.parametrize(
    ("answers", "settings", "count"),
    [
        (["accept", "reject", "ignore"], {}, 4),
        (["accept", "reject", "ignore"], {"data.ignore_columns": ["answer"]}, 12),
        (["accept", "reject", "ignore"], {"data.label_column": "answer"}, 12),
        (["call back", "reject", "ignore"], {}, 12),
    ],
)
def test_a_label_that_its_annotator_rejected_is_not_learned(bert, tmp_path, answers, settings, count):
    rows = [{"text": "ba", "label": "xy"[at % 2], "answer": answers[at % 3]} for at in range(12)]
    task = task_of("classify", bert, **settings)
    assert read(task, write(tmp_path / "a.jsonl", rows)).count == count
    assert ("line 2: left out, as its answer is reject (4 such" in said(task)) == (count == 4)


def test_a_table_without_a_header_takes_no_name_for_a_column(bert, tmp_path):
    with pytest.raises(UserError, match="the columns go by number, from 1 to 2"):
        read(
            task_of("classify", bert, **{"data.header": False, "data.text_column": "review"}),
            tmp_path / "a.csv",
            "ba be,0\nbi bo,1\n",
        )

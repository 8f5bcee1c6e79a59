"""A column of labels as people write it."""

import pytest

from bert_engine.support.errors import UserError
from bert_engine.tasks.base import SourceModel
from tests.tasks.toys import read, task_of, write


def labels_of(task, examples):
    targets = examples["targets"]
    if task.kind == "number":
        return targets.values.tolist()
    found = [[task.labels[one] for one in targets[row]] for row in range(len(targets))]
    return found if task.kind == "multi" else [label for (label,) in found]


@pytest.fixture
def read_cells(bert, tmp_path):
    def with_task(cells, suffix=".csv", task=None, **settings):
        task = task or task_of("classify", bert, **settings)
        path = write(tmp_path / f"data{suffix}", [{"text": "ba", "label": cell} for cell in cells])
        return task, labels_of(task, read(task, path))

    return with_task


@pytest.mark.parametrize(
    ("suffix", "cells", "expected"),
    [
        (".csv", ["1", "1.0", " 1", "10", "2.0", "-1"], ["1", "1", "1", "10", "2", "-1"]),
        (".csv", ["0E+00", "1.00E+00", "\uff11", "007"], ["0", "1", "1", "007"]),
        (".csv", ["0", "1", "NA"] * 2, ["0", "1", "NA"] * 2),
        (".jsonl", [1, 1.0, " 1", 0], ["1", "1", "1", "0"]),
        (".csv", ["spam", "Spam", "spam ", "ham\u00a0", "e\u0301", "\u00e9"], ["spam"] * 3 + ["ham", "é", "é"]),
        (".csv", ["NA", "None", "null", "nan", "[removed]"], ["NA", "None", "null", "nan", "[removed]"]),
        (".jsonl", [True, False, "TRUE", True], ["true", "false", "true", "true"]),
        (".csv", ["sport|golf", "sport|chess", "Food, drink"], ["sport|golf", "sport|chess", "Food, drink"]),
        (".csv", ["0.5", "3", "1e-1", "-2.25"], pytest.approx([0.5, 3, 0.1, -2.25])),
        (".jsonl", [["a", "b"], [], "B", ["a", "a"], ["b"]], [["a", "b"], [], ["b"], ["a"], ["b"]]),
        (".csv", ["['a', 'b']", '["a"]', "['b' 'c']", "[]", ""], [["a", "b"], ["a"], ["b", "c"], [], []]),
        (".csv", ["a|b", "a", "b", "b | c"], [["a", "b"], ["a"], ["b"], ["b", "c"]]),
        (".csv", ["a, b", "a", "b"], [["a", "b"], ["a"], ["b"]]),
        (".jsonl", [[0, 1, 1], [1.0, 0.0, 0.0]], [["1", "2"], ["0"]]),
    ],
)
def test_labels_are_read_as_meant(read_cells, suffix, cells, expected):
    assert read_cells(cells, suffix)[1] == expected


def test_integers_keep_their_order_and_another_spelling_is_told(read_cells):
    task, _ = read_cells(["10", "2", "2", "02", "0"])
    assert task.labels == ("0", "2", "10")
    assert task.said[0].endswith("data.csv, line 5: the label '02' is read as '2'")


@pytest.mark.parametrize(
    ("suffix", "cells", "message"),
    [
        (".csv", ["a", "b", " "], "line 4: the label is empty; fill it in"),
        (".jsonl", ["a", None, "b"], "line 2: the label is empty"),
        (".jsonl", [0.5, float("nan"), 1.5], "line 2: the label must be a number"),
        (".jsonl", ["a", {"b": 1}], "line 2: a label must be a name or a number"),
        (".csv", ["0.5"] * 20 + ["n/a"], "line 22: the label 'n/a' is no number"),
        (".csv", ["0", "1"] * 10 + ["1.5"], "line 22: the label '1.5' is no whole number"),
        (".csv", ["1", "0,5", "2,25"], "line 3: '0,5' may be a number or several labels"),
        (".csv", ["0", "1", "1", "#DIV/0!"], "line 5: the label '#DIV/0!' is no number"),
        (".csv", ["0.5", "2", "3", "(1.5)", "(1.5)"], "line 5: the label '.1.5.' is no number"),
        (".csv", ["a", "A"], "has only the label"),
    ],
)
def test_a_label_that_cannot_be_read_is_named_with_its_line(read_cells, suffix, cells, message):
    with pytest.raises(UserError, match=f"data{suffix}.*{message}"):
        read_cells(cells, suffix)


def test_a_row_of_totals_is_no_silent_class(bert, tmp_path):
    task = task_of("classify", bert)
    read(task, tmp_path / "a.csv", "text,label\nba,0\nbe,0\nbi,2\nbo,2\n,4\n")
    assert [line.partition("a.csv, ")[2] for line in task.said] == [
        "line 6: the text is empty (1 such in all)",
        "line 6: no other row has the label '4'",
    ]


@pytest.mark.parametrize(("first", "second", "total"), [(1, 2, 3), (0.5, 1.25, 1.75)])
def test_a_last_row_called_total_is_refused_and_the_word_is_a_text_elsewhere(bert, tmp_path, first, second, total):
    rows = f"ba,{first}\nbe,{second}\n"
    with pytest.raises(UserError, match=r"a\.csv, line 4: the last row is a total"):
        read(task_of("classify", bert), tmp_path / "a.csv", f"text,label\n{rows}Total,{total}\n")
    for content in (f"Total,{total}\n{rows}", f"{rows}total,{first}\n"):
        assert read(task_of("classify", bert), tmp_path / "b.csv", f"text,label\n{content}").count == 3


def test_the_kind_and_the_names_can_be_given(read_cells):
    assert read_cells(["1", "4"], **{"task.kind": "number"})[1] == [1, 4]
    assert read_cells(["0.5", "1.5"], **{"task.kind": "single"})[1] == ["0.5", "1.5"]
    assert read_cells(["a/b", "c"], **{"task.separator": "/"})[1] == [["a", "b"], ["c"]]
    task, labels = read_cells(["1", "0"], **{"task.labels": ["no", "yes", "maybe"]})
    assert (task.labels, labels) == (("no", "yes", "maybe"), ["yes", "no"])
    assert read_cells(["1", "2"], **{"task.labels": [2, 1]})[1] == ["1", "2"]


@pytest.mark.parametrize(("cells", "named"), [(["ham", "spma"], r"line 3.*'spma'.*is it spam"), (["0"], "line 2.*'0'")])
def test_a_label_that_only_the_validation_file_has_is_refused(read_cells, cells, named):
    task, _ = read_cells(["ham", "spam"])
    assert read_cells(["SPAM"], task=task)[1] == ["spam"]
    with pytest.raises(UserError, match=named):
        read_cells(cells, task=task)


def test_integers_are_the_ids_of_a_trained_model_which_is_told(read_cells):
    source = SourceModel("sst", None, ("NEGATIVE", "POSITIVE"))
    task, labels = read_cells(["1", "0"], trains=False, source=source)
    assert labels == ["POSITIVE", "NEGATIVE"] and "ids of sst" in task.said[0]
    assert read_cells(["pos"], trains=False, source=source, **{"task.labels": ["neg", "pos"]})[1] == ["pos"]
    with pytest.raises(UserError, match="line 3: the label '-1'"):
        read_cells(["1", "-1"], trains=False, source=source)


def test_a_data_set_keeps_its_own_class_names_in_their_order(bert, tmp_path):
    import datasets

    features = datasets.Features(
        {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["z", "2", "1"])}
    )
    for name, labels in (("good", [2, 0]), ("hidden", [0, -1])):
        datasets.Dataset.from_dict({"text": ["ba", "be"], "label": labels}, features).to_parquet(
            tmp_path / f"{name}.parquet"
        )
    task = task_of("classify", bert)
    assert labels_of(task, read(task, tmp_path / "good.parquet")) == ["1", "z"]
    assert task.labels == ("z", "2", "1")
    with pytest.raises(UserError, match=r"hidden\.parquet, row 2: the label -1 is none of"):
        read(task, tmp_path / "hidden.parquet")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,category\nba,x\n", r"a\.csv, line 1: no column 'label'.*data\.label_column"),
        ("a.jsonl", '{"text": "ba", "label": 1}\n{"label": 0}\n', r"a\.jsonl, line 2: no column 'text'"),
        (
            "a.jsonl",
            '{"text": ["ba"], "label": 1}\n',
            r"a\.jsonl, line 1: data\.text_column must name a column of text",
        ),
        ("a.csv", "text,label\n", r"a\.csv holds no examples"),
        ("a.csv", "text,label\n,a\n,b\n", r"a\.csv, line 2: the text is empty, as in every row"),
        ("a.txt", "ba x\n", r"a\.txt is plain text"),
    ],
)
def test_a_file_without_texts_and_labels_is_refused(bert, tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(task_of("classify", bert), tmp_path / name, content)

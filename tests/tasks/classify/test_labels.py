"""A column of labels as people write it."""

import re

import pytest

from bert_engine.data.files import File
from bert_engine.support.errors import UserError
from bert_engine.tasks.base import SourceModel
from tests.tasks.toys import read, remedies, said, task_of, write

WHOLE = [str(number * 37) for number in range(12)]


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
        (".csv", ["{'a', 'b'}", "{'a'}", "set()"], [["a", "b"], ["a"], []]),
        (".csv", ["('a', 'b')", "('a',)", "()"], [["a", "b"], ["a"], []]),
        (".csv", ['{a,"b c"}', "{a}", '{"b c"}', "{}"], [["a", "b c"], ["a"], ["b c"], []]),
        (".csv", ["yes", "{unsure}", "(none)", "(1, 2)"], ["yes", "{unsure}", "(none)", "(1, 2)"]),
        (".csv", ["a", '{"choices":["a","b"]}', "b"], [["a"], ["a", "b"], ["b"]]),
        (".jsonl", ["a", {"choices": ["a", "b"]}, "b"], [["a"], ["a", "b"], ["b"]]),
        (".csv", ["a|b", "a", "b", "b | c"], [["a", "b"], ["a"], ["b"], ["b", "c"]]),
        (".csv", ["a, b", "a", "b"], [["a", "b"], ["a"], ["b"]]),
        (".csv", ["yes", "[can't tell]", "no", "[a, b]"], ["yes", "[can't tell]", "no", "[a, b]"]),
        (".csv", ["[yes]", "[no idea]"], ["[yes]", "[no idea]"]),
        (".csv", ["[0, 10]", "(10, 20]", "over 20"], ["[0, 10]", "(10, 20]", "over 20"]),
        (".csv", ["[a, b]", "[c d]", "[]"], [["a", "b"], ["c d"], []]),
        (".csv", ["[3]", "[1 4]"], [["3"], ["1", "4"]]),
        (".csv", ["-1", "0", "1"], ["-1", "0", "1"]),
        (".csv", ["+", "-", "0"], ["+", "-", "0"]),
        (".csv", ["a", "-", "b"], ["a", "b"]),
        (".csv", ["1.5", "-", "2.25"], [1.5, 2.25]),
        (".csv", ["1.50", "2.25", "1.50"], [1.5, 2.25, 1.5]),
        (".csv", ["a|b", "-", "a", "b"], [["a", "b"], [], ["a"], ["b"]]),
        (".csv", ["[True, False]", "[True, True]"], [["0"], ["0", "1"]]),
        (".jsonl", [[0, 1, 1], [1.0, 0.0, 0.0]], [["1", "2"], ["0"]]),
    ],
)
def test_labels_are_read_as_meant(read_cells, suffix, cells, expected):
    assert read_cells(cells, suffix)[1] == expected


def test_integers_keep_their_order_and_another_spelling_is_told(read_cells):
    task, _ = read_cells(["10", "2", "2", "02", "0"])
    assert task.labels == ("0", "2", "10")
    assert "data.csv, line 5: the label '02' is read as '2'" in said(task)
    assert "Rows of each: 0 1, 2 3, 10 1" in said(task)


@pytest.mark.parametrize(
    ("suffix", "cells", "message"),
    [
        (".csv", ["a", "b", " "], "line 4: the label is empty; fill it in"),
        (".jsonl", ["a", None, "b"], "line 2: the label is empty"),
        (".jsonl", [0.5, float("nan"), 1.5], "line 2: the label must be a number"),
        (".jsonl", ["a", [["b"]]], "line 2: a label must be a name or a number"),
        (".csv", ["0.5"] * 20 + ["n/a"], "line 22: the label 'n/a' is no number"),
        (".csv", ["0", "1"] * 10 + ["1.5"], "line 22: the label '1.5' is no whole number"),
        (".csv", ["1", "0,5", "2,25"], "line 3: '0,5' may be a number or several labels"),
        (".csv", ["0", "1", "1", "#DIV/0!"], "line 5: the label '#DIV/0!' is no number"),
        (".csv", ["0.5", "2", "3", "(1.5)", "(1.5)"], "line 5: the label '.1.5.' is no number"),
        (".jsonl", [[0, 0, 1], [0, 1], [1, 0, 0]], "line 2: there are 2 values, where the first row has 3"),
        (".csv", ["[0, 1]", "", "[1, 1]"], "line 3: the label '' does not have a value for each class"),
        (".jsonl", [[3, 0, 0], [1, 1, 1]], "line 1: the value for the label '0' must be a flag or a probability"),
        (".jsonl", [[0.5, 2.5], [1.5, 0.5]], "line 1: .* from 0 to 1; got '2.5'"),
        (".csv", ["a", "b" * 1001], "line 3: the label 'bbb.* has 1,001 characters"),
        (".jsonl", ["a", "b," * 600_000], "line 2: a cell of labels may have 1,000,000 characters"),
        (".csv", ["a", "A"], "has only the label"),
    ],
)
def test_a_label_that_cannot_be_read_is_named_with_its_line(read_cells, suffix, cells, message):
    with pytest.raises(UserError, match=f"data{suffix}.*{message}"):
        read_cells(cells, suffix)


@pytest.mark.parametrize(
    ("cells", "readings"),
    [
        (["3.1", "3.10", "4.2"] * 2, [["3.1", "3.10", "4.2"] * 2, pytest.approx([3.1, 3.1, 4.2] * 2)]),
        (["x;y", "y;z", "x"], [["x;y", "y;z", "x"], [["x", "y"], ["y", "z"], ["x"]]]),
        (["x|y", "y|z"], [["x|y", "y|z"], [["x", "y"], ["y", "z"]]]),
        (["0", "1", "2", "-1"], [["0", "1", "2"], ["0", "1", "2", "-1"]]),
        (WHOLE, [WHOLE, list(map(int, WHOLE))]),
        ([f"${cell}" for cell in WHOLE], [[f"${cell}" for cell in WHOLE]]),
        (["x y", "y x", "x", "y"], [["x y", "y x", "x", "y"], [["x", "y"], ["x", "y"], ["x"], ["y"]]]),
        (["x#y", "x", "y"], [["x#y", "x", "y"], [["x", "y"], ["x"], ["y"]]]),
        (["a", "", "b"], [["a", "b"]]),
    ],
)
def test_where_two_readings_fit_each_remedy_gives_its_own(read_cells, cells, readings):
    with pytest.raises(UserError, match=r"data\.csv, line") as question:
        read_cells(cells)
    assert [read_cells(cells, **remedy)[1] for remedy in remedies(question.value)] == readings


def test_rows_that_are_left_out_are_counted_and_a_label_to_skip_must_occur(read_cells):
    task, labels = read_cells(["a", "?", "b", "-", "?"], **{"data.skip_labels": ["?"]})
    assert labels == ["a", "b"]
    assert "line 3: left out, as data.skip_labels has '?' (2 such in all)" in said(task)
    assert "line 5: left out, as '-' means no label (1 such in all)" in said(task)
    assert read_cells(["a", "-"], **{"task.labels": ["a", "-"]})[1] == ["a", "-"]
    with pytest.raises(UserError, match=r"data\.skip_labels has 'c'"):
        read_cells(["a", "b"], **{"data.skip_labels": ["c"]})


@pytest.mark.parametrize(
    ("rows", "line"),
    [
        ("1,ba,0\n2,be,0\n3,bi,2\n4,bo,2\nTotal,,4\n", 6),
        ("1,ba,0.5\n2,be,1.25\n,Total,1.75\n3,bi,2\n", 4),
        ("1,ba,0.5\n2,be,1.25\n,Average,0.88\n", 4),
        ("1,ba,1.5\n" * 5 + ",Summe,7.5\n", 7),
    ],
)
def test_a_total_is_refused_by_its_line(bert, tmp_path, rows, line):
    with pytest.raises(UserError, match=rf"a\.csv, line {line}: this row is a total"):
        read(task_of("classify", bert), tmp_path / "a.csv", f"id,text,label\n{rows}")


@pytest.mark.parametrize("rows", ["Total,3\nba,1\nbe,2\n", "ba,1\nbe,2\ntotal,1\n", "ba,1\nbe,2\nbi,3\n"])
def test_a_row_that_is_only_like_a_total_is_an_example(bert, tmp_path, rows):
    assert read(task_of("classify", bert), tmp_path / "a.csv", f"text,label\n{rows}").count == 3


@pytest.mark.parametrize("code", ["-999", "9999", "-999.0", "99999999"])
def test_a_code_for_a_missing_number_is_refused_until_it_is_skipped(bert, tmp_path, code):
    content = f"text,label\nba,1.5\nbe,{code}\nbi,4\nbo,2.5\nbu,{code}\n"
    with pytest.raises(UserError, match=r"line 3: .* so far from all others, 1\.5 to 4") as caught:
        read(task_of("classify", bert), tmp_path / "a.csv", content)
    skipped = re.search(r"skip_labels=\[(.*)\]", str(caught.value))[1]
    assert read(task_of("classify", bert, **{"data.skip_labels": [skipped]}), tmp_path / "a.csv", content).count == 3


def test_a_regression_needs_two_numbers(bert, tmp_path):
    with pytest.raises(UserError, match=r"every label is 2\.5"):
        read(task_of("classify", bert), tmp_path / "a.csv", "text,label\nba,2.5\nbe,2.5\n")


def test_each_label_may_have_a_column(bert, tmp_path):
    with pytest.raises(UserError, match=r"set data\.label_column=\[y,z\]"):
        read(task_of("classify", bert), tmp_path / "b.csv", "id,text,y,z\n7,ba,0,1\n8,be,1,1\n")
    task = task_of("classify", bert, **{"data.label_column": ["z", "y"], "data.skip_labels": [-1]})
    examples = read(task, tmp_path / "a.csv", "y,text,z,x\n1,ba,yes,1\n,be,0.0,1\n-1,bo,-1,0\nTRUE,bi,0,0\n")
    assert labels_of(task, examples) == [["z", "y"], [], ["y"]] and "not using 'x'" in said(task)


@pytest.mark.parametrize(
    ("cells", "kind", "labels"),
    [
        ([[0.25, 0.75], [1, 0]], "single", ("0", "1")),
        ([{"b": 0.25, "a": 0.75}, {"b": 1}], "single", ("b", "a")),
        ([[0.75, 0.75], [1, 0]], "multi", ("0", "1")),
    ],
)
@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_probabilities_are_soft_targets(bert, tmp_path, suffix, cells, kind, labels):
    task = task_of("classify", bert)
    examples = read(task, write(tmp_path / f"a{suffix}", [{"text": "ba", "label": cell} for cell in cells]))
    assert (task.kind, task.labels) == (kind, labels)
    assert examples["soft"].values.tolist() == [[0.25 if kind == "single" else 0.75, 0.75], [1, 0]]


def test_a_model_with_a_number_among_its_names_reads_numbers_as_names(read_cells):
    source = SourceModel("stars", None, ("1", "2", "none"))
    assert read_cells(["1", "2"], trains=False, source=source)[1] == ["1", "2"]


def test_many_classes_and_long_lists_are_read_and_more_than_the_limit_are_refused(read_cells):
    names = [f"c{number}" for number in range(5000)]
    assert read_cells([str(names), "['c1']"])[0].describe().startswith("any of 5,000 classes")
    with pytest.raises(UserError, match="line 20002: there are more than 20,000 different labels"):
        read_cells([f"c{number}" for number in range(20_010)])


def test_a_folder_for_each_class_is_a_table(bert, tmp_path):
    for name in ("good/1.txt", "good/2.txt", "bad/1.txt", "bad/2.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("ba\nbe")
    task, examples = task_of("classify", bert).learn([File(path) for path in sorted(tmp_path.glob("*/*"))])
    assert labels_of(task, examples) == ["bad", "bad", "good", "good"]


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
    assert labels == ["POSITIVE", "NEGATIVE"] and "ids of sst" in said(task)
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
    assert labels_of(task, read(task, tmp_path / "hidden.parquet")) == ["z"]
    assert "hidden.parquet, row 2: left out, as the data set's -1 means no label" in said(task)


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

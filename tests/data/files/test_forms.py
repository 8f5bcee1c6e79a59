"""One labelled set gives the same rows in every form, or a refusal whose remedy works."""

import json
import random

import pytest

from bert_engine.data.config import ReadingConfig
from bert_engine.data.files import File, class_folders, open_table, text_columns
from bert_engine.data.inputs import find_to_score
from bert_engine.support.errors import UserError
from tests.data.files.forms import FORMS, NUMBERED, ONE_LINE_FORMS, openpyxl, pandas

WORDS = ["kettle", "late", "text", "label", "café", "1", "2", "NA", "it's", "#1", "a;b", "x|y", "so,", '"', '"no"']


def open_as(path, **keys):
    config = ReadingConfig(**keys)
    wanted = {"data.text_column": config.text_column, "data.label_column": config.label_column}
    parts = find_to_score(path, config).parts
    return class_folders(parts, wanted) or open_table(parts[0], wanted, config.dialect), wanted


def read(path, content=None, **keys):
    if content is not None:
        path.write_text(content, encoding="utf-8")
    table, wanted = open_as(path, **keys)
    return [tuple(map(str, record.values)) for record in table.records(wanted)]


def labelled_set(rng, signs):
    words, labels = WORDS[:2] * 4 + rng.sample(WORDS + signs, 6), rng.choice([["0", "1"], ["NA", "yes", "1.10"]])
    texts = [
        " ".join([*rng.choices(words, k=rng.randint(2, 6)), "end"]).strip() for _ in range(rng.choice([6, 20, 70]))
    ]
    return [{"text": text, "label": labels[number % len(labels)]} for number, text in enumerate(texts)]


@pytest.mark.parametrize("name", FORMS | ONE_LINE_FORMS)
def test_every_form_gives_the_rows_that_were_written(tmp_path, name):
    seeds, refused = range(8 if name.endswith("xlsx") else 40), 0
    for seed in seeds:
        rows, path = labelled_set(random.Random(seed), ["a\nb", "a\tb"] * (name in FORMS)), tmp_path / str(seed) / name
        path.parent.mkdir()
        keys = (FORMS | ONE_LINE_FORMS)[name](path, rows) or {}
        try:
            found = read(path, **keys)
        except UserError as error:
            assert "data.quoting" in str(error), seed
            found, refused = read(path, **keys, quoting="double" if name in FORMS else "none"), refused + 1
        expected = [tuple(row.values()) for row in rows]
        assert found == expected or (name == "folders" and sorted(found) == sorted(expected)), seed
    assert refused <= 0.1 * len(seeds)


def test_a_table_without_a_header_is_asked_about_and_loses_no_row(tmp_path):
    content = "the kettle leaks\t1\nit came late\t2\n"
    for keys in ({}, {"text_column": 1, "label_column": 2}):
        with pytest.raises(UserError, match=r"data.header=false"):
            read(tmp_path / "a.tsv", content, **keys)
    with pytest.raises(UserError, match=r"data.header=false"):
        read(tmp_path / "a.txt", content * 2)
    assert read(tmp_path / "a.tsv", **NUMBERED) == [("the kettle leaks", "1"), ("it came late", "2")]
    with pytest.raises(UserError, match=r"line 1: this is a header"):
        read(tmp_path / "a.tsv", "text\tlabel\n" + content, **NUMBERED)


def test_two_delimiters_that_fit_are_asked_about(tmp_path):
    with pytest.raises(UserError, match=r"set data.delimiter"):
        read(tmp_path / "a.csv", "good kettle;1,5\nbad one;2,0\n", **NUMBERED)
    assert read(tmp_path / "a.csv", **NUMBERED, delimiter=";") == [("good kettle", "1,5"), ("bad one", "2,0")]


def test_prose_is_told_from_ids_and_labels(tmp_path):
    (tmp_path / "a.tsv").write_text("".join(f"id{n}\tlost card\tmy card {n} is gone\t卡片丢了{n}\n" for n in range(9)))
    assert text_columns(open_as(tmp_path / "a.tsv", header=False)[0]) == ["3", "4"]


@pytest.mark.parametrize(
    "content", ["text, and more of it\nno commas\n", "text\tO\nis\tO\n", "text\tx\na\tO\n\nb\tO\n"]
)
def test_prose_and_tagged_words_are_no_tables(tmp_path, content):
    (tmp_path / "a.txt").write_text(content)
    assert open_as(tmp_path / "a.txt")[0] is None


@pytest.mark.parametrize("keys", [{"sheet": "A"}, {"delimiter": "tab"}, {"header": False}])
def test_a_key_that_bears_on_no_file_is_an_error(tmp_path, keys):
    with pytest.raises(UserError, match=f"data.{next(iter(keys))} is for .*leave it out"):
        read(tmp_path / "a.jsonl", '{"text": "a", "label": 1}\n', **keys)


@pytest.mark.parametrize("name", ["a.csv", "a.parquet", "a.jsonl"])
def test_several_columns_are_one_text_in_records_and_in_batches(tmp_path, name):
    frame, path = pandas.DataFrame({"Title": ["a", None, "c"], "body": ["x", "y", ""], "label": 1}), tmp_path / name
    {".csv": frame.to_csv, ".parquet": frame.to_parquet}.get(
        path.suffix, lambda path: frame.to_json(path, orient="records", lines=True)
    )(path)
    table, wanted = open_as(path, text_column=["title", "body"])
    assert [batch.columns[0] for batch in table.batches(wanted, 2)] == [["a x", "y"], ["c"]]
    assert table.sources_of(wanted["data.text_column"]) == ["Title", "body"]


def test_batches_of_parquet_keep_their_types_and_row_numbers(tmp_path):
    pandas.DataFrame({"text": list("abc"), "label": range(3)}).astype({"label": "int8"}).to_parquet(tmp_path / "a.pq")
    table, wanted = open_as(tmp_path / "a.pq")
    batches = list(table.batches(wanted, 2))
    assert [(list(one.numbers), one.columns[1].to_pylist()) for one in batches] == [([1, 2], [0, 1]), ([3], [2])]
    assert batches[0].columns[1].type == table.arrow_type("label") == "int8"


def test_a_record_without_a_wanted_key_is_named_and_late_keys_are_found(tmp_path):
    content = '{"text": "a", "label": 1}\n' * 200 + '{"body": "b", "label": 1}\n'
    with pytest.raises(UserError, match=r"line 201: no column 'text'"):
        read(tmp_path / "a.jsonl", content)
    assert open_as(tmp_path / "a.jsonl")[0].all_columns() == ["text", "label", "body"]


def test_a_lone_column_has_a_record_for_each_row(tmp_path):
    texts = ["hello", "text", "", "a, b", ""]
    pandas.DataFrame({"text": texts}).to_csv(tmp_path / "a.csv", index=False)
    table = open_table(File(tmp_path / "a.csv"), wanted := {"key": "text"}, keep_blank=True)
    assert [record.values[0] for record in table.records(wanted)] == texts


def test_fasttext_with_several_labels_gives_lists(tmp_path):
    rows = read(tmp_path / "a.train", "__label__a one\n__label__a __label__b two  words\n")
    assert rows == [("one", "['a']"), ("two  words", "['a', 'b']")]


def test_a_workbook_s_sheets_numbers_merged_cells_and_errors(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    for name, rows in {"Train": [[42, 1.0], ["b", None], ["c", 2.5]], "Test": [["#NAME?", 1]]}.items():
        sheet = book.create_sheet(name)
        for row in [["text", "label"], *rows]:
            sheet.append(row)
    book["Train"].merge_cells("B2:B3")
    book.save(path)
    assert read(path, sheet="train") == read(tmp_path, sheet="train") == [("42", "1"), ("b", "1"), ("c", "2.5")]
    for keys, message in [({}, "Train, Test; set data.sheet"), ({"sheet": "Test"}, r"'Test', row 2: .*#NAME\?")]:
        with pytest.raises(UserError, match=message):
            read(path, **keys)
    book["Train"]["CV900000"] = "stray"
    book.save(path)
    with pytest.raises(UserError, match=r"row 900,000 .* the limit"):
        read(path, sheet="Train")


@pytest.fixture
def small_limit(monkeypatch):
    for module in ("parts", "json_tables", "arrow_tables"):
        monkeypatch.setattr(f"bert_engine.data.files.{module}.MAX_CHARS", 100)


@pytest.mark.parametrize("name", ["plain.csv", "a.jsonl", "a.parquet"])
def test_a_cell_past_the_limit_is_refused_by_its_place(tmp_path, small_limit, name):
    FORMS[name](tmp_path / name, [{"text": "a", "label": "1"}, {"text": "a" * 101, "label": "1"}])
    with pytest.raises(UserError, match=r"(line|row) [23]: this (line|cell) has more than"):
        read(tmp_path / name)


def test_a_json_list_past_that_size_is_streamed(tmp_path, small_limit):
    rows = [{"text": f"café {number}", "label": number / 2} for number in range(5000)]
    assert read(tmp_path / "a.json", json.dumps(rows, ensure_ascii=False)) == [
        (row["text"], str(row["label"])) for row in rows
    ]
    with pytest.raises(UserError, match=r"not strictly JSON .* JSON Lines"):
        read(tmp_path / "a.json", json.dumps([*rows, {"text": float("nan")}]))

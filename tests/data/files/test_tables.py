import csv
import gzip
import io
import json
import random

import pytest
from xopen import xopen

from bert_engine.data.files import Dialect, File, Text, TextOptions, find_source, open_table
from bert_engine.support.errors import UserError
from tests.data.samples import stored_texts

TEXTS = ["one café", 'two, "quoted"\nlines', "three"]
WANTED = {"data.text_column": "text", "data.label_column": "label"}


def documents(path, **dialect):
    return [chunk.text for chunk in Text(File(path), TextOptions(dialect=Dialect(**dialect))).chunks()]


def by_pandas(path, rows, sign, index):
    pandas = pytest.importorskip("pandas")
    pandas.DataFrame(rows).to_csv(path, sep=sign, index=index)


def by_csv(path, rows, sign, quote_all):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(
            file, rows[0], delimiter=sign, quoting=csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL
        )
        writer.writeheader()
        writer.writerows(rows)


def by_datasets(path, rows, sign, _):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_list(rows).to_csv(path, sep=sign)


def by_join(path, rows, sign, _):
    path.write_text("".join(sign.join(map(str, row)) + "\n" for row in [rows[0], *map(dict.values, rows)]))


def random_rows(rng, signs):
    """Few of the signs at a time, and seldom: a file full of them gives its kind away."""
    signs, rate = rng.sample(signs, rng.randint(1, len(signs))), rng.choice([0.05, 0.2, 0.5])

    def text():
        words = [rng.choice(signs) if rng.random() < rate else rng.choice(["a", "bc", " de"]) for _ in range(4)]
        return "".join([*words[:2], "x", *words[2:]]).strip(" ")

    columns = rng.choice([["text"], ["id", "text"], ["text", "label"], ["id", "text", "label"]])
    rows = [{"id": n, "text": text(), "label": rng.choice(["yes", "no"])} for n in range(rng.choice([1, 3, 8, 30]))]
    return [{column: row[column] for column in columns} for row in rows]


@pytest.mark.parametrize(("write", "files"), [(by_pandas, 300), (by_csv, 1000), (by_datasets, 40), (by_join, 1000)])
def test_a_table_gives_the_documents_that_were_written_or_a_message_with_the_line(tmp_path, write, files):
    read = 0
    for seed in range(files):
        rng = random.Random(seed)
        rows = random_rows(rng, ['"', ",", "'"] if write is by_join else ['"', ",", "\t", "\n"])
        sign = "\t" if write is by_join else rng.choice(",\t")
        path = tmp_path / ("a.tsv" if sign == "\t" else "a.csv")
        write(path, rows, sign, rng.random() < 0.5)
        expected = ["\n".join(map(str.rstrip, row["text"].strip().split("\n"))) for row in rows]
        try:
            assert documents(path) == expected, (seed, path.read_text())
            read += 1
        except UserError as error:
            assert ", line " in str(error) and "data.quoting" in str(error)
            assert documents(path, quoting="none" if write is by_join else "double") == expected, seed
    assert read > 0.85 * files


def test_quotes_in_a_tsv_without_quoting_join_no_rows(tmp_path):
    texts = [('"{} opens', "{} plain", '{} closes"')[n % 3].format(n) for n in range(1000)]
    by_join(tmp_path / "a.tsv", [{"id": n, "text": text} for n, text in enumerate(texts)], "\t", None)
    assert documents(tmp_path / "a.tsv") == texts


def test_an_ambiguous_file_is_settled_by_a_key(prepare, tmp_path):
    (tmp_path / "a.tsv").write_text('text\n"one\ntwo"\nthree\n')
    with pytest.raises(UserError, match=r"a.tsv, line 2: .*data.quoting"):
        prepare(tmp_path / "a.tsv")
    assert stored_texts(prepare(tmp_path / "a.tsv", quoting="none")) == ['"one', 'two"', "three"]
    assert stored_texts(prepare(tmp_path / "a.tsv", quoting="double")) == ["one\ntwo", "three"]


def test_a_surplus_field_is_an_error_though_it_is_empty(tmp_path):
    (tmp_path / "a.csv").write_text("id,text,note\n1,red, green,\n")
    with pytest.raises(UserError, match="line 2: the header has 3 fields and this row has 4"):
        documents(tmp_path / "a.csv")


def test_a_header_may_start_with_a_tab_and_a_lone_column_may_hold_one(tmp_path):
    pandas = pytest.importorskip("pandas")
    pandas.DataFrame({"text": TEXTS}).to_csv(tmp_path / "a.tsv", sep="\t")
    assert documents(tmp_path / "a.tsv") == TEXTS
    (tmp_path / "a.csv").write_text("text\na\tb\nc\n")
    assert documents(tmp_path / "a.csv") == ["a\tb", "c"]


@pytest.fixture
def data_set():
    datasets = pytest.importorskip("datasets")
    features = {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "yes"])}
    return datasets.Dataset.from_dict({"text": TEXTS, "label": [0, 1, 0]}, features=datasets.Features(features))


def as_lines(data):
    return [json.dumps(row).encode() + b"\n" for row in data]


def zstd_frame(content):
    frame = io.BytesIO()
    with xopen(frame, "wb", format="zst", threads=0) as file:
        file.write(content)
    return frame.getvalue()


def write_feather(data, path):
    import pyarrow.feather

    pyarrow.feather.write_feather(data.data.table, path)


SAVERS = {
    "a.jsonl.zst": lambda data, path: path.write_bytes(b"".join(map(zstd_frame, as_lines(data)))),
    "named-wrongly.jsonl.zst": lambda data, path: path.write_bytes(gzip.compress(b"".join(as_lines(data)))),
    "a.json": lambda data, path: path.write_text(json.dumps(list(data), indent=2)),
    "a.parquet.gzip": lambda data, path: data.to_pandas().to_parquet(path, compression="gzip"),
    "a.parquet": lambda data, path: data.to_parquet(path),
    "a.arrow": write_feather,
    "saved": lambda data, path: data.save_to_disk(path, num_shards=2),
    "a.csv": lambda data, path: data.to_csv(path),
}


@pytest.mark.parametrize("name", SAVERS)
def test_each_format_gives_its_documents_and_its_records(prepare, tmp_path, data_set, name):
    (tmp_path / "text").mkdir()
    SAVERS[name](data_set, tmp_path / "text" / name)
    assert stored_texts(prepare(tmp_path / "text")) == TEXTS
    tables = [open_table(part, WANTED) for part in find_source(tmp_path / "text", "data.train").parts]
    records = [record for table in tables for record in table.records(WANTED)]
    assert [(text, int(label)) for text, label in (r.values for r in records)] == [*zip(TEXTS, [0, 1, 0], strict=True)]
    assert name in records[0].place
    assert tables[0].class_names("label") == (["no", "yes"] if name in ("saved", "a.parquet", "a.arrow") else None)


def test_a_zstd_file_that_is_cut_short_is_named(tmp_path):
    (tmp_path / "a.txt.zst").write_bytes(zstd_frame(b"one\n") + zstd_frame(b"two three four\n")[:-3])
    with pytest.raises(UserError, match=r"a\.txt\.zst is damaged or cut short"):
        documents(tmp_path / "a.txt.zst")


def test_tables_in_memory_are_read_in_their_order_and_known_by_their_content(prepare, data_set):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"text": [*TEXTS, None], 7: [1, "mixed", 2.5, None]})
    assert stored_texts(prepare(frame)) == TEXTS
    before = prepare(data_set.select([2, 0]))
    assert stored_texts(before) == [TEXTS[2], TEXTS[0]]
    prepare(data_set.select([2, 0]).flatten_indices(), resuming=before.fingerprints)
    with pytest.raises(UserError, match="has changed"):
        prepare(data_set, resuming=before.fingerprints)


def test_lists_stay_lists_and_empty_texts_keep_their_rows(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": ["a", "b"], "label": [1, 2]}\n{"text": ""}\n')
    records = open_table(File(tmp_path / "a.jsonl"), WANTED).records(WANTED, optional=["data.label_column"])
    assert [record.values for record in records] == [(["a", "b"], [1, 2]), ("", None)]
    (tmp_path / "a.csv").write_text("text,label\n,1\n,\nb,2\n")
    for keep_blank, lines in [(False, [2, 4]), (True, [2, 3, 4])]:
        records = open_table(File(tmp_path / "a.csv"), WANTED, keep_blank=keep_blank).records(WANTED)
        assert [record.number for record in records] == lines


@pytest.mark.parametrize(
    ("cell", "texts"),
    [(lambda text: f'"{text}"' if "," in text else text, ["a, b", "c", "d, e"]), ('"{}"'.format, "abcdefgh")],
)
def test_tabs_with_the_quotes_of_a_spreadsheet_need_no_key(tmp_path, cell, texts):
    by_join(tmp_path / "a.tsv", [{"text": cell(text), "label": 1} for text in texts], "\t", None)
    assert documents(tmp_path / "a.tsv") == list(texts)

import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc
import zipfile

import pytest

from bert_engine.data.files.documents import CHUNK_CHARS
from bert_engine.support.errors import UserError
from tests.data.samples import prose, stored_ids, stored_texts, write

DOCUMENTS = ['A café, "quoted";\nits second line.', "第二 document 🙂", "The last one."]
PLAIN = "\n\n".join(DOCUMENTS) + "\n"
JSON_LINES = "".join(json.dumps({"id": n, "text": text}) + "\n" for n, text in enumerate(DOCUMENTS))


def table(delimiter=",", header=("id", "text", "source"), **options):
    out = io.StringIO()
    rows = [header, *((n, text, "web") for n, text in enumerate(DOCUMENTS))]
    csv.writer(out, delimiter=delimiter, lineterminator="\n", **options).writerows(rows)
    return out.getvalue()


SAVINGS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "trailing spaces": lambda text: text.replace("\n", "  \n").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "blank lines around": lambda text: f"\n\n{text}\n \n".encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
}
FORMATS = {
    "a.txt": PLAIN,
    "wiki_00": "".join(f'<doc id="1" title="T">\n{text}\n\n</doc>\n' for text in DOCUMENTS),
    "wiki_01": JSON_LINES,
    "a.jsonl": JSON_LINES,
    "A.CSV.gz": table(),
}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("saving", SAVINGS)
def test_every_format_gives_the_same_documents_however_it_is_saved(prepare, tmp_path, name, saving):
    (tmp_path / name).write_bytes(SAVINGS[saving](FORMATS[name]))
    assert stored_texts(prepare(tmp_path / name)) == DOCUMENTS


@pytest.mark.parametrize(
    "content",
    [
        table(";"),
        table("\t"),
        table("|", quoting=csv.QUOTE_ALL),
        table(header=("ID", " Text ", "Source")),
        "sep=;\n" + table(";"),
        "Reviews, 2024\n" + table(),
        "Reviews,,\n,,\n" + table() + ",,\n\n",
        table() + "id,text,source\n9,,web\n",
    ],
)
def test_a_csv_is_read_as_spreadsheets_save_it(prepare, tmp_path, content):
    (tmp_path / "a.csv").write_text(content, encoding="utf-8")
    assert stored_texts(prepare(tmp_path / "a.csv")) == DOCUMENTS


@pytest.mark.parametrize("content", ["text\n{}\n{}\n", "id\ttext\n1\t{}\n2\t{}\n"])
def test_text_needs_no_quotes_where_it_cannot_be_mistaken(prepare, tmp_path, content):
    documents = ['"Yes," she said, "1,000".', "No; never."]
    (tmp_path / "a.tsv").write_text(content.format(*documents))
    assert stored_texts(prepare(tmp_path / "a.tsv")) == documents


def test_parquet_gives_its_named_column(prepare, tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.table({"id": range(4), "body": [*DOCUMENTS, None]}), tmp_path / "a.parquet")
    assert stored_texts(prepare(tmp_path / "a.parquet", text_column="body")) == DOCUMENTS
    with pytest.raises(UserError, match=r"a.parquet: no column 'text' among 'id', 'body'; set data.text_column"):
        prepare(tmp_path / "a.parquet")
    with pytest.raises(UserError, match="row 1: id must be text; got 0"):
        prepare(tmp_path / "a.parquet", text_column="id")


def test_plain_text_without_blank_lines_has_a_document_a_line_unless_told_otherwise(prepare, tmp_path):
    lines = write(tmp_path / "lines.txt", ["one\ntwo"])
    assert stored_texts(prepare(lines)) == ["one", "two"]
    assert stored_texts(prepare(lines, documents="blank_lines")) == ["one\ntwo"]
    assert stored_texts(prepare(write(lines, ["one\ntwo", "three"]), documents="lines")) == ["one", "two", "three"]


def test_json_records_without_text_are_skipped_and_half_an_emoji_is_dropped(prepare, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": null}\n{"text": " "}\n{"Text": "cut \\ud83d"}\n')
    assert stored_texts(prepare(tmp_path / "a.jsonl")) == ["cut"]


def zipped():
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr("a.txt", PLAIN)
    return out.getvalue()


BROKEN = {
    "latin.txt": (b"fine\n" * 30_000 + b"caf\xe9 au lait\n", r"line 30001: the byte 0xe9 is not UTF-8; save .* UTF-8"),
    "latin.txt.gz": (gzip.compress(b"fine\ncaf\xe9\n"), "line 2: the byte 0xe9"),
    "cut.jsonl": (b'{"text": "a"}\n\n{"text": "b\n', "line 3: not valid JSON .* mend or remove the line"),
    "array.json": (b'[{"text": "a"},\n7]', "record 2: each item must be a JSON object"),
    "other.jsonl": (b'{"text": "a"}\n{"txt": "b"}\n', r"line 2: no column 'text' .*data.text_column.*is it txt"),
    "list.jsonl": (b'{"text": ["a"]}\n', "line 1: text must be text"),
    "other.csv": (b"Title\nid;body\n1;a\n", "line 2: no column 'text' among 'id', 'body'; set data.text_column"),
    "typed.csv": (b"id,type,body\n1,text,a\n2,image,b\n", "line 1: no column 'text'"),
    "twice.csv": (b"text,text\na,b\n", "line 1: 2 columns are called 'text'"),
    "comma.csv": (b'id,text\n1,"a\nb"\n2,c, d\n', "line 4: the header has 2 fields and this row has 3; put .* quotes"),
    "open.csv": (b'id,text\n1,"a\n2,b\n', "line 2: unexpected end of data"),
    "cut.txt.gz": (gzip.compress(PLAIN.encode())[:-12], "damaged or cut short"),
    "a.zip": (zipped(), "is a zip archive .* unpack it"),
    "000000_0": (b"PAR1\x15\x04\x82", "is Parquet; end its name in .parquet"),
    "pointer.txt": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
    "splits.json": (b'{"train": [{"text": "a"}], "test": [{"text": "b"}]}', r"several lists of records \(train, test"),
    "rows.jsonl": (b'["text", "label"]\n["a", "b"]\n', "record 1: each item must be a JSON object"),
    "comma.json": (b'[{"text": "a"},\n{"text": "b"}\n{"text": "c"}]', "line 3: not valid JSON"),
    "halves.txt": (b"fine\n\xed\xa0\xbd\n", "line 2: this is half of a surrogate pair"),
    "table.txt": (b"id\ttext\n1\ta\n2\tb\n", "looks like a table; set data.delimiter"),
    "cut.xlsx": (zipped(), "damaged or is no workbook"),
    "empty.txt": (b"", None),
    "blank.csv": (b"id,text\n1, \n", None),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_its_line_and_the_remedy(prepare, tmp_path, name):
    content, message = BROKEN[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{message}" if message else f"data.train is empty.*{name}"):
        prepare(tmp_path / name)
    assert not list(tmp_path.glob("run/cache/tokens-*/"))


def test_a_document_of_many_chunks_has_the_tokens_that_it_has_as_a_whole(prepare, tmp_path, any_tokenizer):
    first_line = " ".join(prose(300))[: 2 * CHUNK_CHARS - 1] + "x"  # Its newline is read on its own.
    document = "\n".join([first_line, *prose(60, seed=1)])
    corpus = prepare(write(tmp_path / "a.txt", [document, "next"]), tokenizer=any_tokenizer)
    whole = corpus.tokenizer.backend.encode_batch([document, "next"], add_special_tokens=False)
    assert stored_ids(corpus.train) == [encoding.ids for encoding in whole]


def test_a_line_without_a_blank_loses_nothing(prepare, tmp_path):
    line = "語x" * 2 * CHUNK_CHARS
    assert stored_texts(prepare(write(tmp_path / "a.txt", [line]))) == [line]


def test_memory_does_not_grow_with_the_length_of_a_line(prepare, tmp_path, tokenizer_files, monkeypatch):
    monkeypatch.setattr("bert_engine.data.store.tokenizing.BATCH_CHARS", 1 << 16)
    words, peaks = "ba" + " " * 98, []
    for count in (30_000, 150_000):
        path = write(tmp_path / "a.txt", [words * count])
        tracemalloc.start()
        assert prepare(path, tokenizer=str(tokenizer_files["wordpiece"])).train.tokens == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0] < path.stat().st_size / 2

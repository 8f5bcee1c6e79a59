"""`predict` over many files: formats, reruns, and what it must not destroy."""

import csv
import datetime
import gzip
import itertools
import json
import os
import shutil
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest

import bert_engine
from bert_engine.cli import main
from bert_engine.inference.corpus.ledger import Ledger
from bert_engine.inference.predictor import Predictor
from tests.tasks.toys import labelled, refusal, write

ROWS = [{"id": f"{number:03}", **row} for number, row in enumerate(labelled(30))]
KEEP = "data.keep_columns=[id]"


class Killed(BaseException):
    pass


@pytest.fixture(autouse=True)
def crawl(tmp_path, monkeypatch, small_chunks):
    monkeypatch.chdir(tmp_path)
    os.makedirs("crawl/year=2024")
    write(tmp_path / "crawl/train.jsonl", ROWS[:10])
    write(tmp_path / "crawl/test.csv", ROWS[10:20])
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS[20:]), "crawl/year=2024/c.parquet")


def predict(model, *arguments):
    return main(["predict", str(model), *arguments, "engine.device=cpu"])


def rows_in(path):
    if path.endswith(".parquet"):
        return pyarrow.parquet.ParquetFile(path).read().to_pylist()
    with (gzip.open if path.endswith(".gz") else open)(path, "rt", encoding="utf-8", newline="") as file:
        if ".jsonl" in path:
            return list(map(json.loads, file))
        return list(csv.DictReader(file, delimiter="\t" if ".tsv" in path else ","))


def content(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def stamps(folder):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.glob("[!.]*.*")}


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet", "a.csv", "a.tsv"])
def test_several_files_go_into_one_output_in_their_order_with_their_ids(classifier, name):
    assert (
        predict(classifier, "crawl/train.jsonl", "crawl/*.csv", KEEP, "crawl/year=2024/c.parquet", "--output", name)
        == 0
    )
    expected, found = bert_engine.load(classifier, {"engine.device": "cpu"}).predict(ROWS), rows_in(name)
    assert [(row["id"], row["label"]) for row in found] == [
        (r["id"], e["label"]) for r, e in zip(ROWS, expected, strict=True)
    ]
    for row, answer in zip(found, expected, strict=True):
        chances = row.get("probabilities") or {
            name: float(row[f"probabilities.{name}"]) for name in answer["probabilities"]
        }
        assert chances == pytest.approx(answer["probabilities"], abs=1e-6)


@pytest.mark.parametrize("name", ["a.parquet", "a.csv", "a.jsonl"])
@pytest.mark.parametrize(("head", "key"), [("Model", "embedding"), ("ForTokenClassification", "entities")])
def test_embeddings_and_entities_fit_every_format(model_of, name, head, key):
    model = model_of("Bert", head, ("O", "B-art", "I-art"))
    assert predict(model, "crawl/train.jsonl", "--output", name) == 0
    for row, answer in zip(
        rows_in(name), bert_engine.load(model, {"engine.device": "cpu"}).predict(ROWS[:10]), strict=True
    ):
        value = json.loads(row[key]) if name == "a.csv" else row[key]
        assert value == (pytest.approx(answer[key], abs=1e-6) if head == "Model" else answer[key])


@pytest.mark.parametrize("name", ["a.parquet", "a.csv", "a.jsonl"])
def test_a_file_without_rows_gives_one_without_results(classifier, tmp_path, name):
    (tmp_path / "none.csv").write_text("id,text\n")
    assert predict(classifier, "none.csv", KEEP, "--output", name) == 0 and rows_in(name) == []


def test_parquet_keeps_the_types_of_kept_columns(classifier):
    columns = {"n": pyarrow.array([None] * 8 + [7], pyarrow.int16()), "day": [datetime.date(2024, 1, 2)] * 9}
    pyarrow.parquet.write_table(table := pyarrow.table({"text": ["ba"] * 9, **columns}), "in.parquet")
    assert predict(classifier, "in.parquet", "data.keep_columns=[n,day]", "--output", "a.parquet") == 0
    assert pyarrow.parquet.read_table("a.parquet", columns=list(columns)) == table.select(list(columns))


def test_parquet_never_turns_a_text_into_a_number(classifier, tmp_path, capsys):
    write(tmp_path / "in.jsonl", [{"text": "ba", "id": one} for one in [1, 2, 3, 4, "007"]])
    assert "several types" in refusal(capsys, "predict", classifier, "in.jsonl", KEEP, "--output", "a.parquet")


@pytest.mark.parametrize(
    ("first", "later", "first_as"),
    [
        (None, 7, None),
        (1, 2.5, 1),
        ({"a": 1}, {"a": 1, "b": 2}, {"a": 1, "b": None}),
        ([1], [1.5], [1]),
        ([], ["a"], []),
        ([1.5], [2], [1.5]),
        ({"a": 1, "b": "x"}, {"b": "y", "a": None}, {"a": 1, "b": "x"}),
    ],
)
def test_parquet_holds_cells_whose_type_shows_late(classifier, tmp_path, monkeypatch, first, later, first_as):
    monkeypatch.setattr("bert_engine.data.examples.chunks._ROWS", 2)
    write(tmp_path / "in.jsonl", [{"text": "ba", "id": one} for one in [first] * 4 + [later]])
    assert predict(classifier, "in.jsonl", KEEP, "--output", "a.parquet") == 0
    assert [row["id"] for row in rows_in("a.parquet")] == [first_as] * 4 + [later]


@pytest.mark.parametrize("cells", [[{}, {}], [2**60 + 1, 0.5], [True, 2], [[1], ["a"]]])
def test_parquet_refuses_cells_that_it_would_change(classifier, tmp_path, capsys, monkeypatch, cells):
    monkeypatch.setattr("bert_engine.data.examples.chunks._ROWS", 1)
    write(tmp_path / "in.jsonl", [{"text": "ba", "id": one} for one in cells])
    assert "write .jsonl" in refusal(capsys, "predict", classifier, "in.jsonl", KEEP, "--output", "a.parquet")


def test_the_type_of_one_file_does_not_round_the_cells_of_another(classifier):
    for name, cell in (("int.parquet", 1), ("float.parquet", 1.5)):
        pyarrow.parquet.write_table(pyarrow.table({"text": ["ba"], "id": [cell]}), name)
    assert predict(classifier, "int.parquet", "float.parquet", "int.parquet", KEEP, "--output", "a.parquet") == 0
    assert {row["id"] for row in rows_in("a.parquet")} == {1, 1.5}


def test_a_categorical_column_goes_with_one_of_texts(classifier):
    pyarrow.parquet.write_table(pyarrow.table({"text": ["ba"], "id": pyarrow.array(["x"]).dictionary_encode()}), "c.pq")
    assert predict(classifier, "c.pq", "crawl/test.csv", KEEP, "--output", "a.parquet") == 0
    assert {row["id"] for row in rows_in("a.parquet")} == {"x", *(row["id"] for row in ROWS[10:20])}


@pytest.mark.parametrize("task", ["classify", "rerank"])
def test_a_kept_column_that_no_record_has_is_refused(reranker, tmp_path, capsys, task):
    write(tmp_path / "in.jsonl", [{"text": "ba", "passage": "be", "id": 1}])
    keys = (f"task.name={task}", "data.keep_columns=[idd]")
    assert "no column 'idd'" in refusal(capsys, "predict", reranker, "in.jsonl", *keys, "--output", "a.jsonl")


def test_kept_numbers_that_json_lacks_give_strict_json(classifier, tmp_path):
    cells = [float("inf"), float("nan"), [1.5, float("-inf"), {"a": float("nan")}]]
    write(tmp_path / "in.jsonl", [{"text": "ba", "id": one} for one in cells])
    assert predict(classifier, "in.jsonl", KEEP, "--output", "a.jsonl") == 0
    assert [row["id"] for row in rows_in("a.jsonl")] == ["Infinity", None, [1.5, "-Infinity", {"a": None}]]


def test_text_that_a_spreadsheet_would_run_stays_text(model_of, tmp_path):
    cells = ["=1+1", " @SUM(A1)", "-2+3", "+cmd|x", "\t=1", "-1.5", 'plain, "quoted"\nline']
    write(tmp_path / "in.jsonl", [{"text": "ba", "=id": cell} for cell in cells])
    model = model_of("Bert", "ForSequenceClassification", ("=a", "=b"))
    assert predict(model, "in.jsonl", "data.keep_columns=['=id']", "--output", "a.csv") == 0
    assert [row["'=id"] for row in rows_in("a.csv")] == [*(f"'{cell}" for cell in cells[:5]), *cells[5:]]
    assert {row["label"] for row in rows_in("a.csv")} <= {"'=a", "'=b"}


def test_a_folder_gets_a_file_for_each_input_and_a_rerun_does_only_what_changed(classifier, tmp_path):
    arguments, scored = ("crawl/**/*.*", KEEP, "--output", "scored/"), tmp_path / "scored"
    assert predict(classifier, *arguments) == 0
    names = ["train.jsonl", "test.csv", "year=2024/c.parquet"]
    assert [row["id"] for name in names for row in rows_in(f"scored/{name}")] == [row["id"] for row in ROWS]
    before, whole = stamps(scored), content(scored)
    assert predict(shutil.copytree(classifier, "moved"), *arguments) == 0 and stamps(scored) == before

    (scored / "test.csv").write_bytes(b"id,label")
    assert predict(classifier, *arguments) == 0 and content(scored) == whole
    assert stamps(scored)["train.jsonl"] == before["train.jsonl"]
    source = tmp_path / "crawl/train.jsonl"
    times = source.stat().st_atime_ns, source.stat().st_mtime_ns
    source.write_text(source.read_text().replace('"000"', '"999"'))
    os.utime(source, ns=times)
    assert predict(classifier, *arguments) == 0 and rows_in("scored/train.jsonl")[0]["id"] == "999"


def test_a_folder_never_mixes_two_jobs_and_keeps_the_users_files(classifier, model_of, tmp_path, capsys):
    assert predict(classifier, "crawl/test.csv", "data.text_column=body", "--output", "scored/") == 1
    assert predict(classifier, "crawl/test.csv", "--output", "scored/") == 0
    (tmp_path / "scored/train.jsonl").write_text("mine")
    before, other = content(tmp_path / "scored"), model_of("Bert", "ForSequenceClassification", ("a", "b"))
    for model, arguments, message in [
        (other, ["crawl/year=2024/c.parquet"], "the model has changed"),
        (classifier, ["crawl/test.csv", "data.seq_length=8"], "data.seq_length was 40 and is now 8"),
        (classifier, ["crawl/test.csv", KEEP], "data.keep_columns was"),
        (classifier, ["crawl/train.jsonl"], "is no result of ours"),
    ]:
        assert message in refusal(capsys, "predict", model, *arguments, "engine.device=cpu", "--output", "scored/")
    assert content(tmp_path / "scored") == before


def test_a_folder_notices_another_prompt(model_of, capsys):
    arguments = (model_of("Bert", "Model"), "crawl/test.csv", "task.prompt_name=query", "--output", "scored/")
    assert predict(*arguments, "task.query_prompt=ba") == 0
    said = refusal(capsys, "predict", *arguments, "task.query_prompt=be", "engine.device=cpu")
    assert "task.query_prompt was ba and is now be" in said


@pytest.mark.parametrize("output", ["crawl/test.csv/", "crawl/test.csv/a.csv", "loop.csv", "x" * 300], ids=len)
def test_an_output_that_cannot_be_is_named(classifier, capsys, output):
    os.symlink("loop.csv", "loop.csv")
    assert output in refusal(capsys, "predict", classifier, "crawl/train.jsonl", "--output", output)


def test_a_standard_output_without_a_reader_ends_the_job(classifier, capsys, monkeypatch):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert predict(classifier, "crawl/test.csv", "--output", "-") == 141 and not capsys.readouterr().err
        patch.setattr(sys, "stdout", None)
        assert "is closed" in refusal(capsys, "predict", classifier, "crawl/test.csv", "--output", "-")


@pytest.mark.parametrize("output", ["out/a.parquet", "out/a.npy", "out/"])
def test_ctrl_c_leaves_no_half_of_a_file(model_of, tmp_path, monkeypatch, output):
    calls, run = itertools.count(), Predictor.run

    def interrupted(*arguments):
        if next(calls) == 9:
            raise KeyboardInterrupt
        return run(*arguments)

    monkeypatch.setattr(Predictor, "run", interrupted)
    write(tmp_path / "in.jsonl", ROWS * 2)
    assert predict(model_of("Bert", "Model"), "in.jsonl", "--output", output) == 130
    assert os.listdir("out") == []


def test_a_damaged_file_is_named_and_the_others_are_done(classifier, tmp_path, capsys):
    (tmp_path / "crawl/a.parquet").write_bytes(b"PAR1 cut short")
    (tmp_path / "crawl/b.jsonl").write_text('{"text": "ba"}\n' * 20 + "{")
    said = refusal(capsys, "predict", classifier, "crawl/*.*", "--output", "scored/")
    assert "crawl/a.parquet is damaged" in said and "crawl/b.jsonl, line 21" in said and "2 of the 4 files" in said
    assert sorted(os.listdir("scored")) == [".bert-engine", "test.csv", "train.jsonl"]


def test_a_file_that_cannot_be_opened_for_its_kept_columns_is_named_too(classifier, tmp_path, capsys):
    (tmp_path / "crawl/a.parquet").write_bytes(b"PAR1")
    assert predict(classifier, "crawl/**/*.*", KEEP, "--output", "scored/") == 1
    assert "a.parquet is damaged" in capsys.readouterr().err and len(rows_in("scored/year=2024/c.parquet")) == 10


def test_a_kill_between_a_record_and_its_file_is_made_up_for(classifier, tmp_path, monkeypatch):
    assert predict(classifier, "crawl/*.*", "--output", "scored/") == 0
    write(tmp_path / "crawl/train.jsonl", ROWS[:3])
    with monkeypatch.context() as patch, pytest.raises(Killed):

        def note(*arguments, original=Ledger.note):
            original(*arguments)
            raise Killed

        patch.setattr(Ledger, "note", note)
        predict(classifier, "crawl/*.*", "--output", "scored/")
    assert predict(classifier, "crawl/*.*", "--output", "scored/") == 0
    assert predict(classifier, "crawl/*.*", "--output", "unbroken/") == 0
    assert content(tmp_path / "scored") == content(tmp_path / "unbroken")


def test_no_output_lands_on_an_input_or_on_the_model(new_run, tmp_path, capsys):
    run = new_run("classify").finish()
    os.symlink("crawl/train.jsonl", "soft.jsonl")
    os.link("crawl/train.jsonl", "hard.jsonl")
    os.symlink("crawl", "linked")
    os.symlink(run.model / "tokenizer.json", "tokens.jsonl")
    before = content(tmp_path)
    for output in ("crawl/train.jsonl", "soft.jsonl", "hard.jsonl", "crawl/", "linked/"):
        assert "is the file that is read" in refusal(capsys, "predict", run.output, "crawl/*.*", "--output", output)
    for output in (
        "run/model/config.json",
        "run/model/adapter_config.json",
        "run/metrics.jsonl",
        "tokens.jsonl",
        "run/template/",
        "run/report/mistakes.csv",
    ):
        assert "files of the model" in refusal(capsys, "predict", run.output, "crawl/*.*", "--output", output)
    assert content(tmp_path) == before
    assert predict(run.output, "crawl/*.*", "--output", "run/answers.jsonl") == 0


@pytest.mark.slow
def test_processes_share_the_files_and_all_finish_beside_a_damaged_one(classifier, tmp_path):
    assert predict(classifier, "crawl/**/*.*", "--output", "alone/") == 0
    (tmp_path / "crawl/a.jsonl").write_text("{")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = ["-m", "bert_engine", "predict", classifier, "crawl/**/*.*", "engine.device=cpu", "--output", "shared/"]
    done = subprocess.run([sys.executable, *torchrun, *command], capture_output=True, text=True, timeout=300)
    assert done.returncode and "Wrote 30 results" in done.stderr
    assert content(tmp_path / "shared").keys() == content(tmp_path / "alone").keys()
    for name in ("train.jsonl", "test.csv", "year=2024/c.parquet"):
        shared, alone = ([float(row["score"]) for row in rows_in(f"{one}/{name}")] for one in ("shared", "alone"))
        assert shared == pytest.approx(alone, abs=1e-6)  # The chunks here are smaller than in another process.


def test_json_lines_that_are_not_plain_keep_their_rows_and_ids(classifier, tmp_path):
    lines = [
        '{"text": "ba", "id": 123456789012345678901234567890}',
        "",
        '{"Text": "\\ud83d", "id": NaN}',
        '{"text": 7}',
    ]
    for line, expected in zip(lines, [[123456789012345678901234567890], [], [None], [None]], strict=True):
        (tmp_path / "in.jsonl").write_text(f'{{"text": "be", "id": 1}}\n{line}\n\ufeff{{"text": "bi", "id": "02"}}')
        assert predict(classifier, "in.jsonl", KEEP, "--output", "a.jsonl") == 0
        assert [row["id"] for row in rows_in("a.jsonl")] == [1, *expected, "02"]

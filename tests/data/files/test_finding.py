import os

import pytest

from bert_engine.support.errors import UserError
from tests.data.samples import stored_texts, write


@pytest.fixture
def folder(tmp_path):
    for name in ("b.txt", "a.TXT", "AA/wiki_00"):
        write(tmp_path / "text" / name, [name])
    for name in (
        "README.md",
        "readme_en.txt",
        "LICENSE",
        ".DS_Store",
        "._a.txt",
        ".git/HEAD",
        "logo.png",
        "state.json",
    ):
        write(tmp_path / "text" / name, ["not the corpus"])
    return tmp_path / "text"


def test_a_folder_gives_its_text_files_in_order_and_lists_them(prepare, folder):
    for _ in ("tokenizing", "reusing"):
        lines = []
        assert stored_texts(prepare(folder, report=lines.append)) == ["AA/wiki_00", "a.TXT", "b.txt"]
        assert lines[0] == f"data.train: {folder}/AA/wiki_00, {folder}/a.TXT, {folder}/b.txt"
        assert any(line.startswith("Passed over") and "README.md" in line and "logo.png" in line for line in lines)


def test_an_empty_file_among_the_shards_is_pointed_out(prepare, folder):
    (folder / "c.jsonl").touch()
    lines = []
    assert prepare(folder, report=lines.append).train.documents == 3
    assert f"No text in {folder}/c.jsonl" in lines


def test_globs_and_lists_take_each_file_once(prepare, folder):
    assert stored_texts(prepare([f"{folder}/*.txt", folder / "b.txt", f"{folder}/**/wiki_*"])) == [
        "b.txt",
        "AA/wiki_00",
    ]


def test_a_file_that_is_named_is_read_whatever_it_is_called(prepare, folder):
    assert stored_texts(prepare(folder / "README.md")) == ["not the corpus"]
    assert stored_texts(prepare(write(folder / "part[1].en", ["brackets"]))) == ["brackets"]


def test_a_link_to_a_parent_folder_does_not_loop(prepare, folder):
    (folder / "AA" / "up").symlink_to(folder)
    assert prepare(folder).train.documents == 3


def test_a_run_does_not_read_its_own_output_as_text(prepare, tmp_path):
    write(tmp_path / "a.txt", ["text"])
    write(tmp_path / "run" / "metrics.jsonl", ['{"step": 1}'])
    for source in (tmp_path, f"{tmp_path}/**/*"):
        assert stored_texts(prepare(source)) == ["text"]
    write(tmp_path / "run" / "own.txt", ["asked for"])
    assert stored_texts(prepare(f"{tmp_path}/run/*.txt")) == ["asked for"]


def test_a_source_without_text_is_refused_before_anything_is_written(prepare, tmp_path):
    write(tmp_path / "pictures" / "a.png", ["x"])
    os.mkfifo(tmp_path / "pipe")
    for source, message in [
        ("nowhere", "data.train: no file or folder matches .*nowhere"),
        ("*.jsonl", "no file or folder matches"),
        ("pictures", "holds no text files, only .*a.png"),
        ("pipe", "is a pipe"),
    ]:
        with pytest.raises(UserError, match=message):
            prepare(tmp_path / source)
    assert not (tmp_path / "run").exists()

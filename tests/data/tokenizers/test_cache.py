"""A tokenizer from the cache is the one that transformers would build."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import transformers

from bert_engine.data.tokenizers import cache, load_tokenizer
from bert_engine.data.tokenizers.preloading import preloading
from bert_engine.support.errors import UserError
from tests.data.samples import mixed, write

TEXTS = [*mixed(20, seed=0), "ba [SEP] </s> [UNK] <unk>", *("0" * size for size in range(30))]


@pytest.fixture(autouse=True)
def reads(tmp_path, monkeypatch):
    """The folders that transformers has read, with a cache that starts empty."""
    reads, from_pretrained = [], transformers.AutoTokenizer.from_pretrained
    monkeypatch.setenv("BERT_ENGINE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(
        transformers.AutoTokenizer,
        "from_pretrained",
        lambda path, **k: reads.append(path) or from_pretrained(path, **k),
    )
    return reads


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "model" / "vocab.txt", ["[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ncat\nCat"])
    write(tmp_path / "model" / "tokenizer_config.json", ['{"truncation_side": "left"}'])
    return write(tmp_path / "model" / "config.json", ['{"model_type": "bert"}']).parent


def behaviour(tokenizer):
    ids, ends = tokenizer.encode(TEXTS)
    return ids.tolist(), ends.tolist(), tokenizer.fingerprint, tokenizer._settings, tokenizer.decode(ids.tolist())


def assert_cached_alike(source, reads):
    first = behaviour(load_tokenizer(source))
    reads.clear()
    assert behaviour(load_tokenizer(source)) == first and not reads


def test_a_second_load_gives_the_same_without_transformers(any_tokenizer, reads):
    assert_cached_alike(any_tokenizer, reads)


def test_special_tokens_that_are_split_stay_so(folder, reads):
    write(folder / "tokenizer_config.json", ['{"split_special_tokens": true}'])
    assert_cached_alike(folder, reads)
    assert len(load_tokenizer(folder).ids("[UNK]")) == 3


def test_a_unigram_keeps_its_scores_to_the_last_bit(tmp_path, reads):
    scores = np.random.default_rng(0).uniform(-15, -5, 60).astype(np.float32).tolist()
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "▁", *("0" * size for size in range(1, 55))]
    source = transformers.XLMRobertaTokenizer(vocab=list(zip(pieces, scores, strict=True)))
    source.save_pretrained(tmp_path / "model")
    assert_cached_alike(tmp_path / "model", reads)
    assert load_tokenizer(tmp_path / "model").backend.to_str() == source.backend_tokenizer.to_str()


def test_loading_and_saving_again_import_neither_transformers_nor_torch(folder, tmp_path):
    load_tokenizer(folder).save(tmp_path / "first", 9)
    code = (
        "import sys, pathlib; from bert_engine.data.tokenizers import load_tokenizer as load\n"
        "load(sys.argv[1]).save(pathlib.Path(sys.argv[2]), 9); print({'transformers', 'torch'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", f"import sys; sys.path[:] = {sys.path}\n{code}", folder, tmp_path / "second"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "set()\n"
    first, second = ({f.name: f.read_bytes() for f in (tmp_path / name).iterdir()} for name in ("first", "second"))
    assert first == second


def test_another_process_can_fill_the_cache(folder, tmp_path, reads, monkeypatch):
    write(tmp_path / "tokenizers.py", ["raise SystemExit"])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [entry for entry in sys.path if entry])
    with monkeypatch.context() as before_torch:
        before_torch.delitem(sys.modules, "torch")
        with preloading(str(tmp_path)):
            pass
    cached = behaviour(load_tokenizer(folder, masked_lm=False))
    assert not reads
    shutil.rmtree(tmp_path / "cache")
    assert behaviour(load_tokenizer(folder, masked_lm=False)) == cached


@pytest.mark.parametrize(
    ("name", "content", "ids"),
    [
        ("vocab.txt", "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nCat\ncat", [6]),
        ("tokenizer_config.json", '{"do_lower_case": false}', [6]),
        ("config.json", '{"model_type": "modernbert"}', [6]),
        ("added_tokens.json", '{"ca": 7}', [7, 1]),
    ],
)
def test_a_changed_file_is_read_anew(folder, name, content, ids):
    assert load_tokenizer(folder).ids("Cat") == [5]
    write(folder / name, [content]).write_text(content)
    assert load_tokenizer(folder).ids("Cat") == ids


def test_another_version_of_transformers_reads_anew(folder, reads, monkeypatch):
    load_tokenizer(folder)
    monkeypatch.setattr("importlib.metadata.version", lambda _: "99")
    monkeypatch.setattr(cache, "_code_key", cache._code_key.__wrapped__)
    load_tokenizer(folder)
    assert len(reads) == 2


def test_what_is_saved_follows_the_length_and_the_model(folder, tmp_path):
    tokenizer, saved = load_tokenizer(folder), []
    for place, (length, model_type) in enumerate([(9, "bert"), (None, "bert"), (9, "modernbert")]):
        out = write(tmp_path / str(place) / "config.json", [json.dumps({"model_type": model_type})]).parent
        tokenizer.save(out, length)
        saved.append(transformers.AutoTokenizer.from_pretrained(out))
    assert [one.model_max_length for one in saved] == [9, tokenizer.model_max_length, 9]
    assert [one.encode("Cat") for one in saved] == [[2, 5, 3]] * 3


def test_a_models_labels_have_no_say(folder, reads):
    load_tokenizer(folder)
    write(folder / "config.json", ['{"model_type": "bert", "id2label": {"0": "no", "1": "yes"}}'])
    load_tokenizer(folder)
    assert len(reads) == 1


def test_files_that_changed_after_loading_are_not_saved_in_its_place(folder, tmp_path):
    load_tokenizer(folder)
    tokenizer = load_tokenizer(folder)
    write(folder / "tokenizer_config.json", ['{"do_lower_case": false}'])
    with pytest.raises(UserError, match="has changed since it was loaded"):
        tokenizer.save(tmp_path / "saved")


def test_a_cache_that_is_damaged_or_cannot_be_written_does_no_harm(folder, tmp_path):
    expected = behaviour(load_tokenizer(folder))
    entries = tmp_path / "cache/tokenizers/read"
    assert entries.stat().st_mode & 0o077 == 0
    for file in list(entries.iterdir()):
        file.write_bytes(file.read_bytes().replace(b"cat", b"dog").replace(b"left", b"right").replace(b": ", b""))
        assert behaviour(load_tokenizer(folder)) == expected
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()
    assert behaviour(load_tokenizer(folder)) == expected

"""The fast encoder gives the ids of the `tokenizers` library, or declines.

BERT_ENGINE_TEST_UNICODE=all tries every code point, and two hundred times as many random texts.
"""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer

from bert_engine.data.files import File, Text, TextOptions
from bert_engine.data.tokenizers import Tokenizer, load_tokenizer
from bert_engine.data.tokenizers.fast import FastEncoder, library
from bert_engine.data.tokenizers.packed import pack_ids
from bert_engine.data.tokenizers.vocabulary import train_tokenizer
from tests.data.samples import mixed, prose, write
from tests.data.tokenizers.odd_texts import each_character, odd_graphemes, odd_texts
from tests.data.tokenizers.published import BERT, MODERNBERT, XLM_R, reachable

ALL = os.environ.get("BERT_ENGINE_TEST_UNICODE") == "all"
COUNT, STRIDE = (200_000, 1) if ALL else (1000, 997)
NORMALIZERS = [
    None,
    normalizers.NFC(),
    normalizers.NFKC(),
    normalizers.Lowercase(),
    normalizers.BertNormalizer(),
    normalizers.BertNormalizer(lowercase=False),
    normalizers.BertNormalizer(clean_text=False, handle_chinese_chars=False, strip_accents=True, lowercase=False),
]


def trained(kind, normalizer=None, prefix_space=False):
    options = {"vocab_size": 1500, "show_progress": False, "special_tokens": ["<unk>"]}
    if kind == "wordpiece":
        backend = tokenizers.Tokenizer(models.WordPiece(unk_token="<unk>"))
        backend.pre_tokenizer, trainer = pre_tokenizers.BertPreTokenizer(), trainers.WordPieceTrainer(**options)
    elif kind == "bpe":
        backend = tokenizers.Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **options)
    else:
        backend = tokenizers.Tokenizer(models.Unigram())
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
        trainer = trainers.UnigramTrainer(unk_token="<unk>", **options)
    backend.normalizer = normalizer
    backend.train_from_iterator([*mixed(60, seed=0), *odd_texts(200, seed=0)], trainer)
    return backend


def rows(ids, ends):
    return [row.tolist() for row in np.split(ids, ends[:-1])]


def declined_by(fast, backend, texts):
    """Returns the texts that it declines, having checked the ids of all."""
    declined = []

    def by_library(texts):
        return [one.ids for one in backend.encode_batch_fast(texts, add_special_tokens=False)]

    ids, counts = fast.encode(texts, lambda rest: declined.extend(rest) or pack_ids(by_library(rest)))
    pairs = zip(texts, rows(ids, counts.cumsum()), by_library(texts), strict=True)
    assert [ascii(text) for text, ours, theirs in pairs if ours != theirs][:5] == []
    return declined


def assert_same_over_unicode(backend, seed, most_declined=0.1):
    pieces = [backend.decode([index]) for index in range(0, backend.get_vocab_size(), 97)]
    texts = [*odd_texts(COUNT, seed, pieces), *odd_graphemes(COUNT, seed), *each_character(STRIDE)]
    for first in range(0, len(texts), 10_000):  # A new encoder for each part, since its table is bounded.
        part = texts[first : first + 10_000]
        assert len(declined_by(FastEncoder.of(backend), backend, part)) < most_declined * len(part)


@pytest.mark.parametrize("seed", range(len(NORMALIZERS)))
def test_each_known_normalizer_gives_the_same_bytes(seed):
    assert_same_over_unicode(trained("bpe", NORMALIZERS[seed], prefix_space=seed % 2 == 1), seed)


@pytest.mark.parametrize("kind", ["wordpiece", "unigram"])
def test_each_known_model_gives_the_same_ids(kind):
    assert_same_over_unicode(trained(kind), seed=10)


@pytest.mark.parametrize("kind", ["uncased", "cased", "bpe"])
def test_the_vocabularies_that_we_train_give_the_same_ids(kind, tmp_path):
    runs = [character * size for character in "x1! \nü\u0301$" for size in (2, 3, 4, 30, 31, 32, 33, 64, 65)]
    path = write(tmp_path / "a.txt", [*mixed(60, seed=0), *(f"a{run}b" for run in runs * 5)])
    backend = train_tokenizer([Text(File(path), TextOptions())], 1500, kind).backend
    assert_same_over_unicode(backend, seed=13, most_declined=0.5)
    declined_by(FastEncoder.of(backend), backend, odd_texts(COUNT, 14, runs))
    assert declined_by(FastEncoder.of(backend), backend, prose(20)) == []


@pytest.mark.hub
@pytest.mark.parametrize("name", [BERT, MODERNBERT, XLM_R])
def test_published_tokenizers_give_the_ids_of_transformers(name):
    theirs = AutoTokenizer.from_pretrained(reachable(name))
    ours = Tokenizer.from_transformers(theirs, name)
    assert_same_over_unicode(theirs.backend_tokenizer, seed=len(name))
    ours.encode(["word " * 300_000])
    texts = [*odd_texts(2000, seed=1), *mixed(200, seed=1), *("0" * size for size in range(40))]
    assert ours._encoder.fast and rows(*ours.encode(texts)) == theirs(texts, add_special_tokens=False)["input_ids"]


@pytest.mark.hub
def test_sentencepieces_normalizer_gives_the_same_bytes():
    normalizer = AutoTokenizer.from_pretrained(reachable("google-t5/t5-small")).backend_tokenizer.normalizer
    assert_same_over_unicode(trained("bpe", normalizer), seed=11)


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "unigram"])
def test_added_tokens_are_found_or_left_to_the_library(kind):
    backend = trained(kind, normalizers.Lowercase(), prefix_space=True)
    plain = ["New York", "new", "  ", "   ", "é!"]
    others = [AddedToken("[L]", lstrip=True), AddedToken("[R]", rstrip=True), AddedToken("[W]", single_word=True)]
    others += [AddedToken("[raw]", normalized=False), AddedToken("Twice"), AddedToken("TWICE")]
    backend.add_tokens([*plain, *others])
    fast = FastEncoder.of(backend)
    assert declined_by(fast, backend, ["ba NEW YORKnew    é!ko", "", "new"]) == []
    texts = odd_texts(COUNT, 12, [*plain, *map(str, others), "<unk>"])
    assert 0 < len(declined_by(fast, backend, texts)) < len(texts) / 2


@pytest.mark.parametrize(
    ("kind", "step", "change"),
    [
        ("bpe", "model", {"dropout": 0.5}),
        ("bpe", "model", {"ignore_merges": True}),
        ("bpe", "pre_tokenizer", {"use_regex": False}),
        ("unigram", "model", {"byte_fallback": True}),
        ("unigram", "model", {"unk_id": None}),
        ("wordpiece", "model", {"unk_token": "none"}),
        ("wordpiece", "pre_tokenizer", {"type": "Whitespace"}),
        ("wordpiece", "normalizer", {"type": "Strip", "strip_left": True, "strip_right": True}),
    ],
)
def test_any_other_setting_is_left_to_the_library(kind, step, change):
    rules = json.loads(trained(kind).to_str())
    rules[step] = (rules[step] or {}) | change
    assert FastEncoder.of(tokenizers.Tokenizer.from_str(json.dumps(rules))) is None


def test_what_would_take_too_long_or_too_much_room_is_declined(monkeypatch):
    backend = trained("bpe", normalizers.NFKC())
    hard = ["a" * 2000, "e" + "\u0301" * 100, "\ufdfa"]  # The last has more tokens than bytes.
    assert declined_by(FastEncoder.of(backend), backend, [*hard, "a" * 1000]) == hard
    monkeypatch.setattr("bert_engine.data.tokenizers.fast.encoder.MOST_CLUSTERS", 0)
    assert declined_by(FastEncoder.of(backend), backend, ["cafe", "café"]) == ["café"]


def test_threads_that_share_a_tokenizer_get_their_own_ids(tokenizer_files):
    tokenizer = load_tokenizer(tokenizer_files["byte_level"])
    batches = [[*odd_texts(300, seed), *prose(500, seed=seed)] for seed in range(6)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(tokenizer.encode, batches))
    assert tokenizer._encoder.fast
    for texts, result in zip(batches, results, strict=True):
        assert rows(*result) == list(map(tokenizer.ids, texts))
    assert [array.size for array in tokenizer.encode([])] == [0, 0]


def test_a_typed_special_token_stays_text_on_the_fast_path_too(tokenizer_files):
    tokenizer, texts = load_tokenizer(tokenizer_files["wordpiece"]), ["ba", "ko [SEP] mi", "", "[MASK]"]
    slowly = rows(*tokenizer.encode(texts))
    assert rows(*tokenizer.encode([*texts, "ba " * 50_000]))[:-1] == slowly and tokenizer._encoder.fast


def test_a_machine_without_a_compiler_gets_the_same_ids(tokenizer_files, tmp_path, monkeypatch):
    monkeypatch.setenv("BERT_ENGINE_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr("bert_engine.data.tokenizers.fast.encoder.load_library", library.load_library.__wrapped__)
    tokenizer = load_tokenizer(tokenizer_files["wordpiece"])
    with pytest.warns(UserWarning, match="slow path.*no-such-compiler"):
        assert tokenizer.encode(["ba " * 50_000])[0].tolist() == tokenizer.ids("ba") * 50_000

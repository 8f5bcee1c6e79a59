import random

import numpy as np
import pytest

from bert_engine.data.tokenizers import load_tokenizer, long_texts
from bert_engine.data.tokenizers.packed import pack_ids
from tests.data.samples import mixed, prose


def rows(ids, ends):
    return [row.tolist() for row in np.split(ids, ends[:-1])]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("limit", [1, 4, 20])
def test_the_tokens_that_truncation_keeps_are_those_of_the_whole_text(any_tokenizer, side, limit):
    rng, tokenizer = random.Random(limit), load_tokenizer(any_tokenizer)
    tokenizer.truncation_side = side
    parts = [*mixed(5, seed=0), *prose(3), " ", "\n", "[SEP]", "\x00" * 200, " " * 700, "a" * 99, "ba" * 60, "l" * 1001]
    texts = ["".join(rng.choices(parts, k=rng.randrange(12))) for _ in range(40)]
    cut, whole = rows(*tokenizer.encode(texts, limit)), rows(*tokenizer.encode(texts))
    kept = slice(limit + 1) if side == "right" else slice(-limit - 1, None)
    assert [row[kept] for row in cut] == [row[kept] for row in whole]
    assert sum(map(len, cut)) < sum(map(len, whole))


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("word", ["word ", "w"])
def test_a_huge_text_is_not_read_beyond_its_first_word_or_window(word, side):
    sizes = []
    long_texts.encode_kept_part(
        lambda texts: sizes.extend(map(len, texts)) or pack_ids([[0] * 999]), [word * 5_000_000], 128, side
    )
    assert 128 < sum(sizes) < (5000 if " " in word else long_texts.LONGEST_WINDOW + 5000)


def test_the_library_gets_bounded_calls_and_gives_the_ids_of_whole_texts(any_tokenizer, monkeypatch):
    monkeypatch.setattr(long_texts, "LONGEST_WINDOW", 200)
    monkeypatch.setattr(long_texts, "_CALL_CHARACTERS", 500)
    tokenizer, texts, calls = load_tokenizer(any_tokenizer), ["", *prose(10), "", "ba"], []

    def encode(texts):
        calls.append(sum(map(len, texts)))
        return pack_ids(map(tokenizer.ids, texts))

    ids, counts = long_texts.encode_in_windows(encode, texts)
    assert rows(ids, counts.cumsum()) == list(map(tokenizer.ids, texts))
    assert long_texts.encode_in_windows(encode, ["." * 2000]).counts[0] >= 2000 and max(calls) <= 500

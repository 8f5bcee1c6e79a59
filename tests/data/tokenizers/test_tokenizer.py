import json

import numpy as np
import pytest
import tokenizers
from transformers import AutoTokenizer

from bert_engine.data.tokenizers.tokenizer import load_tokenizer
from bert_engine.data.tokenizers.words import Boundaries
from bert_engine.support.errors import UserError
from tests.data.samples import prose, stored_ids, stored_texts, write
from tests.data.tokenizers.published import reachable

TYPED = "ba [MASK] ko [SEP] <s> mi</s> <mask> [CLS] <pad>"
BERT_SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def assert_transformers_agrees(tokenizer, folder):
    tokenizer.save(folder, max_length=77)
    (folder / "config.json").write_text('{"model_type": "bert"}')
    theirs = AutoTokenizer.from_pretrained(folder)
    text = "Balan korit, Café mi."
    assert theirs(text)["input_ids"] == tokenizer.encode_prompt(text)
    assert (theirs.mask_token_id, theirs.pad_token_id) == (tokenizer.special.mask, tokenizer.special.pad)
    assert tokenizer.special.mask in theirs(f"ba {theirs.mask_token}.")["input_ids"]
    assert (theirs.model_max_length, len(theirs)) == (77, tokenizer.vocab_size)
    assert load_tokenizer(folder).fingerprint == tokenizer.fingerprint


def test_special_tokens_typed_in_the_corpus_stay_text(prepare, tmp_path, any_tokenizer):
    corpus = prepare(write(tmp_path / "a.txt", [TYPED, "ba"]), tokenizer=any_tokenizer)
    assert not corpus.tokenizer.is_special[stored_ids(corpus.train)[0]].any()
    assert [text.lower().replace(" ", "") for text in stored_texts(corpus)] == [TYPED.lower().replace(" ", ""), "ba"]


def test_truncation_and_padding_in_a_tokenizer_file_are_turned_off(prepare, tmp_path, tokenizer_files):
    limited = tokenizers.Tokenizer.from_file(str(tokenizer_files["byte_level"]))
    limited.enable_truncation(8)
    limited.enable_padding(length=8)
    limited.save(str(tmp_path / "limited.json"))
    documents = [*prose(2), "ba"]
    corpus = prepare(write(tmp_path / "a.txt", documents), tokenizer=str(tmp_path / "limited.json"))
    assert stored_texts(corpus) == documents


def test_a_prompt_may_call_the_mask_by_either_name(any_tokenizer):
    tokenizer = load_tokenizer(any_tokenizer)
    special, (words, _) = tokenizer.special, tokenizer.encode(["balan"])
    expected = [special.cls, special.mask, *tokenizer.encode([" balan"])[0], special.mask, special.sep]
    assert tokenizer.encode_prompt("[MASK] balan <mask>") == expected
    assert tokenizer.decode(words.tolist()) == "balan"


def test_a_saved_tokenizer_is_the_same_in_transformers(any_tokenizer, tmp_path):
    assert_transformers_agrees(load_tokenizer(any_tokenizer), tmp_path)


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "answerdotai/ModernBERT-base",
    ],
)
def test_published_tokenizers_keep_typed_tokens_as_text_and_show_their_words(name):
    tokenizer = load_tokenizer(reachable(name))
    ids, _ = tokenizer.encode([TYPED + " word" * 600])
    assert len(ids) > 600 and not tokenizer.is_special[ids].any()
    ids, _ = tokenizer.encode(["A (hypsilophodont) ate, überraschenderweise, 語語."])
    starts = Boundaries(tokenizer).starts_word(ids[:-1], ids[1:])
    words = [tokenizer.decode(word.tolist()) for word in np.split(ids, starts.nonzero()[0] + 1)]
    assert words[1:6] == ["(", "hypsilophodont", ")", "ate", ","] and words[6].endswith("berraschenderweise")


@pytest.mark.parametrize(("words", "expected"), [(["ko", "ba"], [6, 5]), (["ko", "Ba"], [6, 1])])
def test_a_vocab_txt_is_cased_if_it_has_capitals(tmp_path, words, expected):
    (tmp_path / "vocab.txt").write_bytes("\r\n".join([*BERT_SPECIALS, *words, "", " ", ""]).encode("utf-8-sig"))
    for source in (tmp_path, tmp_path / "vocab.txt"):
        assert load_tokenizer(source).encode(["Ba Ko"])[0].tolist() == expected
        assert load_tokenizer(source).vocab_size == 7


def test_vocab_json_with_merges_loads(tmp_path, tokenizer_files):
    original = load_tokenizer(tokenizer_files["byte_level"])
    original.backend.model.save(str(tmp_path))
    assert load_tokenizer(tmp_path).encode_prompt("Balan [MASK].") == original.encode_prompt("Balan [MASK].")


def test_special_tokens_may_have_any_name(tmp_path):
    write(tmp_path / "vocab.txt", ["\n".join([*BERT_SPECIALS[:4], "ba", "@gap@"])])
    assert load_tokenizer(tmp_path).special.mask == 6  # transformers adds the one that is missing.
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"mask_token": "@gap@"}))
    assert load_tokenizer(tmp_path).encode_prompt("ba @gap@ [MASK]") == [2, 4, 5, 5, 3]


def test_a_tokenizer_that_cannot_be_read_is_named(tmp_path):
    write(tmp_path / "broken" / "tokenizer.json", ["{"])
    write(tmp_path / "notes.txt", ["some prose"])
    write(tmp_path / "korean" / "vocab.txt", ["[UNK]"])
    write(tmp_path / "korean" / "tokenizer_config.json", ['{"tokenizer_class": "KoBertTokenizer"}'])
    write(tmp_path / "notepad" / "vocab.txt", ["[UNK]"])
    write(tmp_path / "notepad" / "config.json", ['{"model_type": "bert"}'])
    write(tmp_path / "notepad" / "tokenizer_config.json", ['\ufeff{"do_lower_case": false}'])
    for source, message in [
        ("korean", "KoBertTokenizer is not in transformers"),
        ("notepad", "BOM"),
        ("none/vocab.txt", "does not exist"),
        ("", "has no tokenizer.json"),
        ("broken", "cannot read the tokenizer"),
        ("notes.txt", "has no line .UNK."),
    ]:
        with pytest.raises(UserError, match=message):
            load_tokenizer(tmp_path / source)

import pytest
from transformers import AutoTokenizer

from bert_engine.data.files import File, Text, TextOptions
from bert_engine.data.tokenizers import vocabulary
from bert_engine.support.errors import UserError
from tests.data.samples import SCRIPTS, mixed, prose, stored_ids, write, write_records

KINDS = ["uncased", "cased", "bpe"]


def train(tmp_path, documents, size, kind="uncased"):
    return vocabulary.train_tokenizer([Text(File(write(tmp_path / "a.txt", documents)), TextOptions())], size, kind)


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_vocabulary_loses_nothing_in_any_script(prepare, tmp_path, kind):
    texts = [*SCRIPTS.values(), *mixed(60, seed=1), "ภาษาไทย" * 20, "ภาษาไทย" * 3000, "x" + "\u0301" * 2000]
    settings = {"tokenizer": None, "vocab_type": kind, "vocab_size": 900, "documents": "files"}
    lines = []
    corpus = prepare(write_records(tmp_path / "a.jsonl", texts), report=lines.append, **settings)
    corpus.tokenizer.save(tmp_path / "model")
    (tmp_path / "model" / "config.json").write_text('{"model_type": "bert"}')
    exported = AutoTokenizer.from_pretrained(tmp_path / "model")
    stored = stored_ids(corpus.train)
    assert stored == exported(texts, add_special_tokens=False)["input_ids"]
    assert corpus.train.counts[exported.unk_token_id] == 0
    assert any("a.jsonl: " in line and " 0.00% of" in line for line in lines)
    kept = {"bpe": str, "cased": lambda text: "".join(text.split())}
    kept["uncased"] = lambda text: "".join(map(str.lower, kept["cased"](text)))
    assert [kept[kind](exported.decode(ids)) for ids in stored] == list(map(kept[kind], texts))
    for one, other in [("ป่า", "ป้า"), ("мой", "мои")]:
        assert exported.encode(one) != exported.encode(other)
    assert (exported.encode("Мой") == exported.encode("мой")) == (kind == "uncased")
    pair = exported("a", "b")
    assert pair["input_ids"].count(exported.sep_token_id) == 2 and pair["token_type_ids"][-1] == 1


@pytest.mark.parametrize("kind", KINDS)
def test_no_word_is_so_long_that_its_time_is_quadratic(tmp_path, kind):
    splitter = train(tmp_path, ["ภาษาไทย"], 300, kind).backend.pre_tokenizer
    assert max(end - start for _, (start, end) in splitter.pre_tokenize_str("ภาษาไทย" * 500 + "่" * 500)) <= 40


@pytest.mark.parametrize(("kind", "size"), [("uncased", 60), ("bpe", 290)])
def test_training_a_vocabulary_repeats(tmp_path, kind, size):
    assert len({train(tmp_path, prose(20), size, kind).fingerprint for _ in range(4)}) == 1


def test_a_vocabulary_keeps_to_its_size_however_many_letters_the_text_has(tmp_path):
    tokenizer = train(tmp_path, [*prose(20), "".join(map(chr, range(0x4E00, 0x5000))), "αβγδ εζηθ"], 64)
    assert tokenizer.vocab_size == tokenizer.backend.get_vocab_size() == 64
    assert tokenizer.is_special.sum() == 5 and not tokenizer.is_special[tokenizer.encode(prose(1))[0]].any()
    with pytest.raises(UserError, match="at least 261"):
        train(tmp_path, prose(20), 64, "bpe")


def test_the_sample_is_bounded_and_from_all_through_the_text_and_no_letter_is_missed(tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary, "SAMPLE_CHARS", 1000)
    taken, sample = [], vocabulary._sample
    monkeypatch.setattr(vocabulary, "_sample", lambda *given: taken.extend(sample(*given)) or taken)
    paths = [write(tmp_path / f"{n}.txt", ["first"] * 10 + ["later"] * 10 + [chr(0x4E00 + n)]) for n in range(300)]
    tokens = vocabulary.train_tokenizer([Text(File(path), TextOptions()) for path in paths], 400).backend.get_vocab()
    assert 950 < sum(map(len, taken)) <= 1000 and 0.8 < taken.count("first") / taken.count("later") < 1.25
    assert all(chr(0x4E00 + n) in tokens for n in range(300))

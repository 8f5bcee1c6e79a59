"""The ids in a store are those that the source's tokenizer gives, and the exported one."""

import json
import shutil
import sys
from fnmatch import fnmatch

import pytest
import sentencepiece
import transformers
from transformers import AutoTokenizer

from bert_engine.cli import main
from bert_engine.data.tokenizers import load_tokenizer
from bert_engine.support.errors import UserError
from tests.data.samples import mixed, stored_ids, write, write_records
from tests.data.tokenizers.published import reachable

BERT_SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
TYPED = ("[URL]", " [UNK] ", "<unk>", "New York", "MKTAYIAK")
PUBLISHED = [
    ("google-bert/bert-base-uncased", {"do_lower_case": False}),
    ("google-bert/bert-base-uncased", {"strip_accents": False, "split_special_tokens": True}),
    ("google-bert/bert-base-cased", {"do_lower_case": True, "tokenize_chinese_chars": False}),
    ("distilbert/distilbert-base-uncased", {"strip_accents": False}),
    ("sentence-transformers/all-MiniLM-L6-v2", {"do_lower_case": False, "strip_accents": True}),
    ("sentence-transformers/all-mpnet-base-v2", {"tokenize_chinese_chars": False}),
    ("FacebookAI/roberta-base", {"add_prefix_space": True}),
    ("answerdotai/ModernBERT-base", {"add_prefix_space": True}),
    ("facebook/esm2_t6_8M_UR50D", {"model_max_length": 8}),
    ("google-t5/t5-small", {"cls_token": "<extra_id_0>", "mask_token": "<extra_id_1>"}),
]


def edit(folder, **settings):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))
    return folder


def vocab_txt(folder, tokens, **settings):
    write(folder / "vocab.txt", ["\n".join([*BERT_SPECIALS, *tokens])])
    return edit(folder, **settings) if settings else folder


@pytest.fixture
def agreed(prepare, tmp_path):
    """The stored tokens of some texts, once they are shown to be those of the export, and of `source`."""

    def agreed(folder, texts, source=None, model_type="bert"):
        corpus = prepare(write_records(tmp_path / "a.jsonl", texts), tokenizer=str(folder), documents="files")
        write(tmp_path / "exported" / "config.json", [json.dumps({"model_type": model_type})])
        corpus.tokenizer.save(tmp_path / "exported")
        exported, stored = load_tokenizer(tmp_path / "exported"), stored_ids(corpus.train)
        assert exported.fingerprint == corpus.tokenizer.fingerprint
        for theirs in (AutoTokenizer.from_pretrained(tmp_path / "exported"), *filter(None, [source])):
            assert stored == [theirs.encode(text, add_special_tokens=False, verbose=False) for text in texts]
        return [list(map(corpus.tokenizer.token, ids)) for ids in stored]

    return agreed


@pytest.mark.hub
@pytest.mark.parametrize(("name", "settings"), PUBLISHED)
def test_published_tokenizers_with_edited_settings(agreed, tmp_path, monkeypatch, name, settings):
    monkeypatch.setattr("bert_engine.data.files.documents.CHUNK_CHARS", 100)
    published = AutoTokenizer.from_pretrained(reachable(name))
    published.add_tokens(["New York"])
    published.add_special_tokens({"extra_special_tokens": ["[URL]"]})
    published.save_pretrained(tmp_path / "source")
    source = AutoTokenizer.from_pretrained(edit(tmp_path / "source", **settings))
    agreed(tmp_path / "source", mixed(80, seed=len(name), extras=TYPED), source)


def test_the_settings_file_overrules_tokenizer_json(agreed, tmp_path):
    folder = vocab_txt(tmp_path / "source", ["the", "cat"])
    load_tokenizer(folder).save(folder)
    assert agreed(edit(folder, do_lower_case=False), ["The Cat"]) == [["[UNK]", "[UNK]"]]


def test_a_typed_special_token_is_that_token_unless_it_shapes_a_batch(agreed, tmp_path, any_tokenizer):
    source = load_tokenizer(any_tokenizer)
    source.transformers.add_special_tokens({"extra_special_tokens": ["[URL]"]})
    source.save(tmp_path / "source")
    assert agreed(tmp_path / "source", ["ba [URL]"])[0][-1] == "[URL]"
    tokenizer = load_tokenizer(tmp_path / "source")
    ids, _ = tokenizer.encode([f"{tokenizer.mask_token} [URL]"])
    assert tokenizer.token(int(ids[-1])) == "[URL]" and not tokenizer.is_special[ids[:-1]].any()


def test_added_tokens_beside_vocab_json_are_kept(agreed, tmp_path, tokenizer_files):
    original = load_tokenizer(tokenizer_files["byte_level"])
    (tmp_path / "source").mkdir()
    original.backend.model.save(str(tmp_path / "source"))
    (tmp_path / "source" / "added_tokens.json").write_text(json.dumps({"covid": original.vocab_size}))
    assert agreed(tmp_path / "source", ["covid"]) == [["covid"]]
    assert load_tokenizer(tmp_path / "source").vocab_size == original.vocab_size + 1


def test_a_sentencepiece_model_alone_is_read_as_deberta_v3_has_it(agreed, tmp_path):
    folder = write(tmp_path / "source" / "config.json", ['{"model_type": "deberta-v2"}']).parent
    roles = {"pad": "[PAD]", "bos": "[CLS]", "eos": "[SEP]", "unk": "[UNK]"}
    options = {f"{role}_id": index for index, role in enumerate(roles)} | {f"{r}_piece": t for r, t in roles.items()}
    with (folder / "spm.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(mixed(300, seed=0)), model_writer=file, vocab_size=400, minloglevel=2, **options
        )
    tokens = agreed(folder, mixed(20, seed=1), AutoTokenizer.from_pretrained(folder), "deberta-v2")
    assert len({token for row in tokens for token in row}) > 100


MECAB = {"tokenizer_class": "BertJapaneseTokenizer", "word_tokenizer_type": "mecab"}
MECAB |= {"mecab_kwargs": {"mecab_dic": "unidic_lite"}}


def test_a_word_splitter_is_used(agreed, tmp_path):
    pytest.importorskip("fugashi")
    folder = vocab_txt(tmp_path / "source", ["東京", "に", "住む", "##に", "##住む", "[", "]", "SEP"], **MECAB)
    source = AutoTokenizer.from_pretrained(folder)
    assert agreed(folder, ["東京に住む", *mixed(10, seed=0)], source)[0] == ["東京", "に", "住む"]
    assert load_tokenizer(folder).encode(["に[SEP]"])[0].tolist() == [6, 10, 12, 11]


def test_a_word_splitter_that_is_not_installed_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "fugashi", None)
    with pytest.raises(UserError, match="install fugashi"):
        load_tokenizer(vocab_txt(tmp_path, ["東京"], **MECAB))


@pytest.mark.parametrize("model_type", ["bert", "megatron-bert", "modernbert"])
def test_a_protein_has_one_token_a_letter(agreed, tmp_path, monkeypatch, model_type):
    write(tmp_path / "source" / "vocab.txt", ["\n".join(["<cls>", "<pad>", "<eos>", "<unk>", *"MKTAY", "<mask>"])])
    folder = edit(tmp_path / "source", tokenizer_class="EsmTokenizer")
    assert agreed(folder, ["MKTAY" * 40], AutoTokenizer.from_pretrained(folder), model_type) == [[*"MKTAY" * 40]]
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    AutoTokenizer.from_pretrained(tmp_path / "exported", trust_remote_code=True).save_pretrained(tmp_path / "again")
    assert AutoTokenizer.from_pretrained(tmp_path / "again", trust_remote_code=True).tokenize("MK") == ["M", "K"]


@pytest.mark.parametrize("named", [{}, {"tokenizer_class": "BertTokenizer"}])
def test_a_hub_model_with_only_a_vocabulary_and_its_settings_loads(tmp_path, monkeypatch, named):
    repository, commit = tmp_path / "models--someone--bert", "0" * 40
    vocab_txt(repository / "snapshots" / commit, ["Cat"], do_lower_case=False, **named)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert load_tokenizer("someone/bert").ids("Cat") == [5]


def test_bertweets_codes_are_downloaded_and_used(agreed, tmp_path, monkeypatch):
    files = {
        "config.json": json.dumps({"model_type": "roberta", "tokenizer_class": "BertweetTokenizer"}),
        "vocab.txt": "".join(f"{token} 1\n" for token in ("ba@@", "ko", "ba", "b@@", "a@@", "k@@", "o", "a")),
        "bpe.codes": "b a 9\nk o</w> 8\n",
        "pytorch_model.bin": "",
    }

    def snapshot_download(name, allow_patterns, ignore_patterns):
        for file in (file for file in files if any(fnmatch(file, pattern) for pattern in allow_patterns)):
            write(tmp_path / name / file, []).write_text(files[file])
        return str(tmp_path / name)

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    assert load_tokenizer("someone/bertweet").ids("bako") == [4, 5]
    assert not (tmp_path / "someone/bertweet/pytorch_model.bin").exists()
    source = AutoTokenizer.from_pretrained(tmp_path / "someone/bertweet")
    assert agreed("someone/bertweet", ["bako ko"], source, "roberta") == [["ba@@", "ko", "ko"]]


@pytest.mark.hub
def test_such_a_model_loads_when_none_of_it_was_downloaded_before(tmp_path, monkeypatch):
    name = reachable("facebook/esm2_t6_8M_UR50D")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    assert load_tokenizer(name).ids("MKT") == [20, 15, 11]
    assert list(tmp_path.glob("empty/*/snapshots/*/vocab.txt"))


@pytest.mark.parametrize("words", [["ป่า", "ป้า"], ["мой", "мои"], ["Мой", "мой"], ["में", "म"]])
def test_a_bare_vocabulary_keeps_the_marks_and_capitals_that_it_has(agreed, tmp_path, words):
    assert agreed(vocab_txt(tmp_path / "source", words) / "vocab.txt", [" ".join(words)]) == [words]


@pytest.mark.parametrize("model_type", ["modernbert", "roberta"])
def test_a_vocabulary_is_read_beside_a_model_whose_own_class_cannot(agreed, tmp_path, model_type):
    write(tmp_path / "source" / "config.json", [json.dumps({"model_type": model_type})])
    assert agreed(vocab_txt(tmp_path / "source", ["cat"]), ["Cat"], model_type=model_type) == [["cat"]]
    assert load_tokenizer(edit(tmp_path / "source", **MECAB)).backend is None


def test_remote_code_is_not_run_and_a_tokenizer_json_stands_in(agreed, tmp_path, tokenizer_files):
    write(tmp_path / "source" / "own.py", ["raise SystemExit"])
    folder = vocab_txt(
        tmp_path / "source", ["ba"], tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", None]}
    )
    with pytest.raises(UserError, match="custom code"):
        load_tokenizer(folder)
    shutil.copy(tokenizer_files["wordpiece"], folder)
    assert agreed(folder, ["ba"]) == [["ba"]]


def test_a_model_without_a_tokenizer_is_refused_and_not_given_an_empty_one(tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"has no tokenizer\.json"):
        load_tokenizer(tmp_path)


def test_limits_that_a_call_left_in_the_tokenizer_are_neither_used_nor_saved(tmp_path, tokenizer_files):
    tokenizer = load_tokenizer(shutil.copy(tokenizer_files["wordpiece"], tmp_path))
    tokenizer.transformers("ba ko mi tu", truncation=True, max_length=3)
    assert len(tokenizer.encode(["ba ko mi tu"])[0]) == 4
    tokenizer.transformers("ba ko mi tu", truncation=True, max_length=3)
    tokenizer.save(tmp_path / "saved")
    assert json.loads((tmp_path / "saved" / "tokenizer.json").read_text())["truncation"] is None


@pytest.mark.parametrize("words", [["ป่า", "ป้า"], ["Cat", "cat"]])
def test_a_models_config_does_not_make_a_bare_vocabulary_uncased(agreed, tmp_path, words):
    write(tmp_path / "source" / "config.json", ['{"model_type": "bert"}'])
    assert agreed(vocab_txt(tmp_path / "source", words), [" ".join(words)]) == [words]


def test_the_embeddings_grow_to_fit_added_tokens(tmp_path, tokenizer_files):
    original, source = load_tokenizer(tokenizer_files["byte_level"]), tmp_path / "source"
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1, "intermediate_size": 8}
    transformers.RobertaForMaskedLM(
        transformers.RobertaConfig(vocab_size=original.vocab_size, **sizes)
    ).save_pretrained(source)
    original.backend.model.save(str(source))
    (source / "added_tokens.json").write_text(json.dumps({"covid": original.vocab_size}))
    data = {"train": str(write(tmp_path / "a.txt", [f"covid {n}" for n in range(9)])), "seq_length": 8}
    config = {"model": {"init_from": str(source)}, "data": data, "train": {"steps": 1, "batch_size": 2}}
    config |= {"engine": {"device": "cpu"}, "output": str(tmp_path / "run")}
    assert main(["pretrain", str(write(tmp_path / "run.yaml", [json.dumps(config)]))]) == 0
    assert AutoTokenizer.from_pretrained(tmp_path / "run/model").encode("covid")[1] == original.vocab_size
    model = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "run/model")
    assert model.get_input_embeddings().num_embeddings == original.vocab_size + 1

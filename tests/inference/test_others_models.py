"""Models that other libraries saved give what those libraries give, or are refused by name."""

import shutil
from unittest import mock

import huggingface_hub
import numpy as np
import peft
import pytest
import tokenizers
import torch
import transformers
from huggingface_hub import errors

import bert_engine
from tests.tasks.toys import TOPICS, WORDS, labelled, refusal, wordpiece, write

CPU = {"engine.device": "cpu"}
TEXTS = [row["text"] for row in labelled(24)]


def assert_classifies_as(folder, model, tokenizer):
    with torch.no_grad():
        theirs = [model.eval()(**tokenizer(text, return_tensors="pt")).logits[0].softmax(0) for text in TEXTS]
    ours = [list(answer["probabilities"].values()) for answer in bert_engine.load(folder, CPU).predict(TEXTS)]
    np.testing.assert_allclose(ours, torch.stack(theirs), atol=1e-5)


def with_adapter(base, config=None, **options):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, **options)
    usual = peft.LoraConfig(
        task_type="SEQ_CLS", r=2, use_rslora=True, init_lora_weights=False, target_modules="all-linear"
    )
    model = peft.get_peft_model(model, config or usual)
    for parameter in filter(lambda one: one.requires_grad, model.parameters()):
        torch.nn.init.normal_(parameter, std=0.2)
    return model


@pytest.mark.parametrize("place", ["alone", "beside"])
def test_an_adapter_is_applied(classifier, tmp_path, place):
    model, folder = with_adapter(classifier), tmp_path / "adapted"
    if place == "beside":
        shutil.copytree(classifier, folder)
    model.save_pretrained(folder)
    assert_classifies_as(folder, model, wordpiece())
    assert list(bert_engine.load(folder, CPU).predict("ba")["probabilities"]) == list(TOPICS)


def test_no_output_lands_on_an_adapter_or_on_its_model(classifier, tmp_path, capsys):
    base, file = shutil.copytree(classifier, tmp_path / "base"), write(tmp_path / "a.csv", labelled(3))
    with_adapter(base).save_pretrained(adapter := tmp_path / "adapted")
    for output in (adapter / "adapter_config.json", base / "config.json"):
        assert "files of the model" in refusal(capsys, "predict", adapter, file, "--output", output)


def test_an_adapter_brings_its_own_head_to_a_pretrained_model(model_of, tmp_path):
    model = with_adapter(model_of("Bert", "ForPreTraining"), num_labels=5)
    model.save_pretrained(tmp_path)
    assert_classifies_as(tmp_path, model, wordpiece())


def test_the_adapter_of_a_run_predicts_as_its_model(new_run, tmp_path):
    run = new_run("classify", **{"model.lora": "{rank: 2}"}).finish()
    expected = bert_engine.load(run.model, CPU).predict(TEXTS)
    assert bert_engine.load(run.output / "adapter", CPU).predict(TEXTS) == expected
    alone = bert_engine.load(shutil.copytree(run.output / "adapter", tmp_path / "alone"), CPU).predict(TEXTS)
    assert [one["score"] for one in alone] == pytest.approx([one["score"] for one in expected], abs=1e-5)


def test_an_adapter_that_cannot_give_its_result_is_refused_by_name(classifier, bert, tmp_path):
    with_adapter(classifier, peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2)).save_pretrained(
        tmp_path
    )
    with pytest.raises(ValueError, match="the PROMPT_TUNING adapter"):
        bert_engine.load(tmp_path, CPU)
    with_adapter(bert).save_pretrained(tmp_path / "b")
    with pytest.raises(ValueError, match=r"neither the adapter .* has bert\.pooler"):
        bert_engine.load(tmp_path / "b", CPU)


def unigram(kind, specials, **options):
    pieces = ["▁", *WORDS, *(f"▁{word}" for word in WORDS)]
    return kind(vocab=[*((name, 0.0) for name in specials), *((piece, -1.0) for piece in pieces)], **options)


def saved(folder, model, tokenizer):
    for one in (model, tokenizer):
        one.save_pretrained(folder)
    return folder, model, tokenizer


def test_a_model_that_reads_its_last_position_gets_no_padding(tmp_path):
    specials = ["<unk>", "<s>", "</s>", "<cls>", "<sep>", "<pad>", "<mask>", "<eod>", "<eop>"]
    tokenizer = unigram(transformers.XLNetTokenizer, specials)
    sizes = {"d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 16, "initializer_range": 0.5}
    model = transformers.XLNetForSequenceClassification(transformers.XLNetConfig(vocab_size=len(tokenizer), **sizes))
    assert_classifies_as(*saved(tmp_path, model, tokenizer))


def test_a_decoder_without_special_tokens_classifies(tmp_path):
    letters = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
    tokenizer = transformers.GPT2Tokenizer(vocab={name: index for index, name in enumerate(letters)}, merges=[])
    sizes = {
        "n_embd": 16,
        "n_layer": 1,
        "n_head": 2,
        "initializer_range": 0.5,
        "bos_token_id": 256,
        "eos_token_id": 256,
    }
    model = transformers.GPT2ForSequenceClassification(transformers.GPT2Config(vocab_size=len(letters), **sizes))
    assert_classifies_as(*saved(tmp_path, model, tokenizer))
    assert len(bert_engine.load(tmp_path, CPU).predict(["", "ba", ""])) == 3


@pytest.mark.parametrize("kind", ["T5EncoderModel", "T5Model"])
def test_a_t5_embeds_with_its_encoder(tmp_path, kind):
    from sentence_transformers import SentenceTransformer

    tokenizer = unigram(transformers.T5Tokenizer, ["<pad>", "</s>", "<unk>"], extra_ids=0)
    config = transformers.T5Config(vocab_size=len(tokenizer), d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    saved(tmp_path / "plain", getattr(transformers, kind)(config), tokenizer)
    theirs = SentenceTransformer(str(tmp_path / "plain"), device="cpu")
    theirs.save(str(tmp_path / "own"))
    for folder in ("plain", "own"):
        np.testing.assert_allclose(
            bert_engine.load(tmp_path / folder, CPU).encode(TEXTS), theirs.encode(TEXTS), atol=1e-5
        )


@pytest.mark.parametrize(("kind", "status"), [(errors.GatedRepoError, 403), (errors.RepositoryNotFoundError, 401)])
def test_a_gated_or_private_model_asks_to_log_in(monkeypatch, kind, status):
    def download(*arguments, **options):
        raise kind("denied", response=mock.Mock(status_code=status, headers={}))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(ValueError, match="hf auth login"):
        bert_engine.load("someone/model")

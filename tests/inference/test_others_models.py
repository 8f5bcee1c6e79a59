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
from safetensors.torch import load_file, save_file

import bert_engine
from bert_engine.support.errors import UserError
from tests.models.families import edit_config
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


@pytest.mark.parametrize("base", [("Bert", "ForPreTraining"), ("DistilBert", "ForMaskedLM")])
def test_an_adapter_brings_its_own_head_to_a_pretrained_model(model_of, tmp_path, base):
    model = with_adapter(model_of(*base), num_labels=5)
    model.save_pretrained(tmp_path)
    assert_classifies_as(tmp_path, model, wordpiece())


@pytest.mark.parametrize(
    ("task", "keys"),
    [("classify", {"data.seq_length": 4}), ("embed", {"task.pooling": "cls", "task.query_prompt": "ko "})],
)
def test_the_adapter_of_a_run_predicts_as_its_model_and_so_does_a_copy(new_run, tmp_path, task, keys):
    run = new_run(task, **{"model.lora": "{rank: 2}"}, **keys).finish()
    copy, file = shutil.copytree(run.output / "adapter", tmp_path / "alone"), run.settings["data.train"]
    expected = bert_engine.load(run.model, CPU)
    assert bert_engine.load(run.output / "adapter", CPU).predict(TEXTS) == expected.predict(TEXTS)
    assert bert_engine.load(copy, CPU).evaluate(file) == pytest.approx(expected.evaluate(file), abs=1e-4)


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


def test_quantized_weights_are_not_taken_for_plain_ones(classifier, new_run, tmp_path, capsys):
    folder = shutil.copytree(classifier, tmp_path / "model")
    edit_config(folder, quantization_config={"quant_method": "gptq", "bits": 4})
    with pytest.raises(ValueError, match="transformers cannot"):
        bert_engine.load(folder, CPU)
    assert "quantization_config is set" in new_run("classify", model=folder).refusal(capsys)


def test_weights_that_a_classifier_has_no_place_for_are_named(classifier, tmp_path, capsys):
    file = shutil.copytree(classifier, tmp_path / "model") / "model.safetensors"
    save_file({"extra.weight": torch.ones(2), **load_file(classifier / file.name)}, file)
    bert_engine.load(file.parent, CPU)
    assert "no place for, such as extra.weight" in capsys.readouterr().err


def test_another_family_is_cut_to_its_positions_or_refused_by_name(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    models = {
        "text": transformers.Data2VecTextModel(transformers.Data2VecTextConfig(max_position_embeddings=18, **sizes)),
        "vit": transformers.ViTModel(transformers.ViTConfig(**sizes)),
        "dpr": transformers.DPRQuestionEncoder(transformers.DPRConfig(**sizes)),
    }
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
        wordpiece().save_pretrained(tmp_path / name)
    assert np.array_equal(*bert_engine.load(tmp_path / "text", CPU).encode(["ba " * 14, "ba " * 40]))
    for name, cause in (("vit", "no model of text"), ("dpr", "no state for each token")):
        with pytest.raises(ValueError, match=cause):
            bert_engine.load(tmp_path / name, CPU | {"task.name": "embed"}).encode("ba")


def test_a_tokenizer_with_other_ids_than_the_models_own_is_refused(model_of, bert):
    with pytest.raises(ValueError, match="has other ids than that of"):
        bert_engine.load(model_of("Roberta", "Model"), CPU | {"data.tokenizer": bert})
    assert bert_engine.load(model_of("Bert", "Model"), CPU | {"data.tokenizer": bert}).encode("ba").any()


def test_a_token_that_the_model_lacks_is_named(classifier, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder := shutil.copytree(classifier, tmp_path / "model"))
    tokenizer.add_tokens(["newword"])
    tokenizer.save_pretrained(folder)
    model = bert_engine.load(folder, {"engine.device": "cpu"})
    assert model.predict(TEXTS) == bert_engine.load(classifier, {"engine.device": "cpu"}).predict(TEXTS)
    with pytest.raises(UserError, match=r"'newword', for which .* has no embedding"):
        model.predict(["a newword"])


def test_classes_of_one_name_each_keep_their_probability(model_of):
    folder = model_of("Bert", "ForSequenceClassification", labels=("bad", "good", "bad"))
    found = bert_engine.load(folder, {"engine.device": "cpu"}).predict("a text")["probabilities"]
    assert list(found) == ["bad", "good", "bad#2"] and sum(found.values()) == pytest.approx(1)


def test_an_adapter_is_not_trained_on_top_of_another(classifier, new_run, tmp_path, capsys):
    with_adapter(classifier).save_pretrained(tmp_path / "adapter")
    run = new_run("classify", model=tmp_path / "adapter", **{"model.lora.rank": 2})
    assert "has an adapter already" in refusal(capsys, *run.arguments())

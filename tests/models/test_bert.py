"""Our BERT against transformers' own, through the import and the export of its weights."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from bert_engine import TransformerConfig
from bert_engine.models.config import EncoderConfig
from bert_engine.models.heads.masked_lm import Bert
from bert_engine.models.huggingface import hf_config
from bert_engine.models.huggingface.hf_weights import as_hugging_face, load_hugging_face
from bert_engine.models.huggingface.pretrained import Pretrained
from bert_engine.support.errors import UserError

VOCABULARY = 75
SIZES = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24, "num_hidden_layers": 2}


def make_theirs(name, folder, **settings):
    kind = getattr(transformers, name)
    model = kind(kind.config_class(vocab_size=VOCABULARY, max_position_embeddings=14, **SIZES, **settings))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(folder)
    return model.eval()


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, edit):
    save_file(edit(load_file(folder / "model.safetensors")), folder / "edited")
    (folder / "edited").replace(folder / "model.safetensors")


def assert_same_logits(ours, theirs):
    ids = torch.randint(3, VOCABULARY, (2, 12))
    torch.testing.assert_close(ours.logits(ids, torch.arange(24)), theirs(ids).logits.flatten(0, 1))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("BertForMaskedLM", {}),
        ("RobertaForMaskedLM", {"hidden_act": "relu"}),
        ("XLMRobertaForMaskedLM", {}),
        ("MegatronBertForMaskedLM", {}),
        *(("BertForMaskedLM", {"hidden_act": name}) for name in ("gelu_new", "relu2", "leaky_relu", "silu")),
    ],
)
def test_an_imported_model_gives_transformers_logits_and_exports_unchanged(tmp_path, name, settings):
    theirs = make_theirs(name, tmp_path, **settings)
    source = Pretrained.find(tmp_path)
    ours = source.load()
    assert_same_logits(ours, theirs)

    saved, exported = load_file(tmp_path / "model.safetensors"), as_hugging_face(ours.state_dict(), ours.config)
    assert exported.keys() == {key for key in saved if ".decoder." not in key}
    assert all(torch.equal(tensor, saved[key]) for key, tensor in exported.items())
    written = hf_config.to_json(ours.config, source.settings)
    assert written == {key: value for key, value in source.settings.items() if key != "transformers_version"}


@pytest.mark.parametrize("name", ["BertForPreTraining", "MegatronBertForPreTraining"])
def test_packed_pairs_give_transformers_loss_and_gradients(tmp_path, device, name):
    theirs = make_theirs(name, tmp_path)
    source = Pretrained.find(tmp_path)
    ours = Bert(EncoderConfig(**vars(source.config) | {"next_sentence": True})).eval()
    assert load_hugging_face(ours, source.read_weights(), name) == ([], {}, [], [])

    keep = torch.arange(12) < torch.tensor([[12], [5], [8]])
    ids, types = torch.randint(3, VOCABULARY, keep.shape), torch.randint(2, keep.shape)
    labels, is_random = ids.masked_fill(~keep | (torch.rand(keep.shape) < 0.6), -100), torch.tensor([0, 1, 1])
    expected = theirs(ids, keep, types, labels=labels, next_sentence_label=is_random).loss
    expected.backward()

    masked = (labels[keep] >= 0).nonzero()[:, 0]
    batch = {
        "input_ids": ids[keep],
        "masked_positions": torch.cat([masked, torch.tensor([0, 0])]),
        "labels": torch.cat([labels[keep][masked], torch.tensor([-100, -100])]),
        "position_ids": torch.arange(12).expand_as(keep)[keep],
        "token_type_ids": types[keep],
        "cu_seqlens": torch.tensor([0, 12, 17, 25, 25], dtype=torch.int32),
        "piece_starts": torch.tensor([0, 12, 17, 0]),
        "next_sentence_labels": torch.cat([is_random, torch.tensor([-100])]),
    }
    loss = ours.to(device)(**{key: tensor.to(device) for key, tensor in batch.items()}, max_seqlen=12).loss
    loss.backward()
    torch.testing.assert_close(loss.cpu(), expected)
    gradients = as_hugging_face({key: p.grad.cpu() for key, p in ours.named_parameters()}, ours.config)
    for key, parameter in theirs.named_parameters():
        torch.testing.assert_close(gradients[key], parameter.grad, msg=key)
    assert not ours.words.grad[VOCABULARY:].any()


def test_an_old_checkpoint_loads_with_its_gamma_beta_and_repeated_decoder(tmp_path):
    theirs = make_theirs("BertForMaskedLM", tmp_path)
    (tmp_path / "model.safetensors").unlink()
    old = {
        key.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): tensor
        for key, tensor in theirs.state_dict().items()
    }
    torch.save({**old, "bert.embeddings.position_ids": torch.arange(14)}, tmp_path / "pytorch_model.bin")
    assert_same_logits(Pretrained.find(tmp_path).load(), theirs)


def test_sharded_weights_load(tmp_path):
    theirs = make_theirs("BertForMaskedLM", tmp_path / "whole")
    theirs.save_pretrained(tmp_path / "shards", max_shard_size="8KB")
    source = Pretrained.find(tmp_path / "shards")
    assert len(source.weight_files()) > 1
    assert_same_logits(source.load(), theirs)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit_config(folder, model_type="gpt2"), "model_type must be one of bert, .* got gpt2"),
        (lambda folder: edit_config(folder, position_embedding_type="relative_key"), "must be absolute"),
        (lambda folder: edit_config(folder, hidden_act="mish"), "hidden_act must be one of .* got mish"),
        (lambda folder: edit_config(folder, num_attention_heads=3), "heads must be a divisor"),
        (lambda folder: edit_config(folder, pad_token_id="a"), "pad_token_id must be a whole number"),
        (lambda folder: edit_config(folder, vocab_size=80), r"must be \[80, 16\]; got \[75, 16\]"),
        (lambda folder: edit_config(folder, num_hidden_layers=3), "lack bert.encoder.layer.2"),
        (lambda folder: edit_config(folder, model_type="bert-engine", format_version=2), "reads format 1; got 2"),
        (lambda folder: (folder / "config.json").write_text("{"), "cannot read .*config.json"),
        (lambda folder: (folder / "config.json").unlink(), "it has no config.json"),
        (lambda folder: (folder / "model.safetensors").write_text("version 1"), "cannot read the weights"),
        (lambda folder: (folder / "model.safetensors").unlink(), "neither model.safetensors nor"),
        (
            lambda folder: edit_weights(folder, lambda w: w | {"cls.predictions.decoder.weight": torch.ones(75, 16)}),
            "must be tied",
        ),
        (
            lambda folder: edit_weights(folder, lambda w: {k: v for k, v in w.items() if not k.startswith("cls")}),
            "has no masked-LM head",
        ),
    ],
)
def test_a_model_that_cannot_be_taken_faithfully_is_refused(tmp_path, damage, message):
    make_theirs("BertForMaskedLM", tmp_path)
    damage(tmp_path)
    with pytest.raises(UserError, match=message):
        Pretrained.find(tmp_path).load()


def test_positions_start_from_small_sinusoids_or_from_noise():
    def positions(init):
        layer = TransformerConfig(hidden_size=64, heads=2)
        return Bert(
            EncoderConfig(layer=layer, num_hidden_layers=1, vocab_size=8, position_init=init)
        ).positions.detach()

    waves, noise = positions("sinusoidal"), positions("normal")
    torch.testing.assert_close(waves[:9, 0], 0.04 * torch.arange(9.0).sin())
    torch.testing.assert_close(waves[:9, 1], 0.04 * torch.arange(9.0).cos())
    assert torch.cosine_similarity(waves[1:], waves[:-1]).min() > 0.9
    assert noise.std().item() == pytest.approx(0.02, rel=0.05)


def test_a_seed_gives_the_parameters_that_stored_runs_began_with_in_their_order():
    layer = TransformerConfig(hidden_size=16, heads=2)
    torch.manual_seed(3)
    model = Bert(
        EncoderConfig(layer=layer, num_hidden_layers=1, vocab_size=64, position_init="normal", next_sentence=True)
    )
    names = [name for name, _ in model.named_parameters()]
    assert names[:7] == [
        "words",
        "positions",
        "token_types",
        "word_bias",
        "norm.weight",
        "norm.bias",
        "layers.0.attn_qkvw",
    ]
    assert [name.partition(".")[0] for name in names[-8::2]] == ["head", "head_norm", "pooler", "next_sentence"]
    torch.manual_seed(3)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 2:
            assert torch.equal(parameter, torch.empty(parameter.shape).normal_(std=0.02)), name


def test_a_sequence_longer_than_the_position_table_is_refused():
    layer = TransformerConfig(hidden_size=8, heads=2)
    model = Bert(EncoderConfig(layer=layer, num_hidden_layers=1, vocab_size=8, max_position_embeddings=4))
    with pytest.raises(ValueError, match="up to 4 tokens; got 5"):
        model.logits(torch.zeros(1, 5, dtype=torch.long), torch.arange(1))

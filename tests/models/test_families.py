"""Each family under each head against transformers' own, through the import and the export."""

import json
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import save_file

from bert_engine.models.build import build_model
from bert_engine.models.encoder import Tokens
from bert_engine.models.huggingface import hf_config
from bert_engine.models.huggingface.hf_weights import as_hugging_face, notices
from bert_engine.models.huggingface.pretrained import Pretrained
from bert_engine.support.errors import UserError
from tests.models.families import TEXT_FAMILIES, VOCABULARY, both_batches, edit_config, saved
from tests.models.swap.models import relative_error

HEADS = {"masked_lm": "ForMaskedLM", "classify": "ForSequenceClassification", "tag": "ForTokenClassification"}
HEADS["none"] = "Model"
BIASED = dict.fromkeys(["attention_bias", "mlp_bias", "norm_bias", "classifier_bias"], True)
VARIANTS = [
    ("Bert", "masked_lm", {"tie_word_embeddings": False}),
    ("Electra", "masked_lm", {"embedding_size": 32}),
    ("Esm", "masked_lm", {"position_embedding_type": "absolute", "emb_layer_norm_before": True}),
    ("ModernBert", "masked_lm", {**BIASED, "decoder_bias": False, "hidden_activation": "silu"}),
    ("ModernBert", "masked_lm", {"layer_types": ["sliding_attention", "full_attention"], "local_rope_theta": 30.0}),
    ("ModernBert", "classify", {"classifier_pooling": "mean", "classifier_activation": "silu"}),
    ("EuroBert", "masked_lm", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    ("EuroBert", "masked_lm", {"num_key_value_heads": 1, "head_dim": 24, "attention_bias": True}),
    ("DebertaV2", "masked_lm", {"legacy": False, "position_biased_input": True, "type_vocab_size": 2}),
    ("DebertaV2", "classify", {"position_buckets": -1, "norm_rel_ebd": "none", "pooler_hidden_act": "tanh"}),
    ("DebertaV2", "none", {"max_relative_positions": -1, "max_position_embeddings": 11}),
    ("Qwen3", "none", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}),
    ("Qwen3", "tag", {"attention_bias": True, "token_classification_bias": False, "num_key_value_heads": 1}),
    ("EuroBert", "classify", {"classifier_pooling": "bos"}),
    ("EuroBert", "classify", {"classifier_pooling": "mean"}),
]


def our_results(model, packed):
    """Without those of the filler, which ends both the tokens and the sequences with two."""
    arguments = (packed[name] for name in ("cu_seqlens", "max_seqlen"))
    results = model.run(Tokens.of(packed["input_ids"], packed["position_ids"], None, *arguments))
    assert results.isfinite().all()
    return results[:-2]


def their_results(model, padded):
    results = model(**padded)[0]
    return results[padded["attention_mask"].bool()] if results.dim() == 3 else results


def export(model, source, carried, folder, complete=True):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(hf_config.to_json(model.config, source.settings if source else {})))
    weights = as_hugging_face(model.state_dict(), model.config) | carried
    save_file({name: t.cpu().clone() for name, t in weights.items()}, folder / "model.safetensors", {"format": "pt"})
    head = HEADS.get(model.config.head, "ForCausalLM").replace("Model", "")
    loaded, report = getattr(transformers, f"AutoModel{head}").from_pretrained(folder, output_loading_info=True)
    assert not (complete and any(report.values())), report
    return loaded


@pytest.mark.parametrize(("family", "head", "fields"), [(f, h, {}) for f in TEXT_FAMILIES for h in HEADS] + VARIANTS)
def test_results_and_gradients_are_transformers_and_survive_the_export(tmp_path, device, family, head, fields):
    theirs = saved(tmp_path, family, HEADS[head], num_labels=3, **fields).to(device)
    source = Pretrained.find(tmp_path)
    assert source.config.head == head
    ours, imported = source.build(source.config)
    assert (imported.new_heads, imported.dropped) == ([], [])

    padded, packed = both_batches(device=device, pad=theirs.config.pad_token_id)
    expected, found = their_results(theirs, padded), our_results(ours.to(device).eval(), packed)
    assert relative_error(found, expected) < 1e-5
    for results in (expected, found):
        results.sin().sum().backward()
    gradients = as_hugging_face({name: p.grad for name, p in ours.named_parameters()}, ours.config)
    largest = max(gradient.norm() for gradient in gradients.values())
    their_parameters = dict(theirs.named_parameters(remove_duplicate=False))
    for name, gradient in gradients.items():
        is_unread = name == "cls.predictions.bias" and not ours.config.tied
        if gradient.norm() > 1e-5 * largest and not is_unread:  # That of K's bias may be rounding alone.
            assert relative_error(gradient, their_parameters[name].grad) < 1e-4, name

    if "lm_predictions.lm_head.weight" in (theirs._tied_weights_keys or {}):
        pytest.skip("this transformers ties a weight that its own class lacks, so it loads no DeBERTa with this head")
    exported = export(ours, source, imported.carried, tmp_path / "out").to(device)
    assert relative_error(their_results(exported, padded), expected) < 1e-6
    assert Pretrained.find(tmp_path / "out").config == source.config


@pytest.mark.parametrize("head", ["classify", "tag"])
@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_a_pretrained_model_gets_a_classifier_that_transformers_loads(tmp_path, family, head):
    saved(tmp_path, family, "ForCausalLM" if family == "Qwen3" else "ForMaskedLM")
    source = Pretrained.find(tmp_path)
    model, imported = source.build(source.config.with_head(head, ["b", "a", "c"]))
    assert imported.new_heads[-1] == "classifier"
    theirs, (padded, packed) = (
        export(model, source, imported.carried, tmp_path / "out"),
        both_batches(pad=source.config.pad_token_id),
    )
    assert theirs.config.id2label == {0: "b", 1: "a", 2: "c"}
    assert relative_error(model.eval()(**packed)[:-2], their_results(theirs, padded)) < 1e-5


@pytest.mark.parametrize("tied", [True, False])
def test_a_decoder_scores_by_the_logits_of_two_tokens(tmp_path, tied):
    theirs = saved(tmp_path, "Qwen3", "ForCausalLM", tie_word_embeddings=tied)
    source, (padded, packed) = Pretrained.find(tmp_path), both_batches()
    model, imported = source.build(source.config)
    model.score_by(5, 9)
    for other in (theirs, export(model, source, imported.carried, tmp_path / "out")):
        logits = other(**padded).logits[torch.arange(3), padded["attention_mask"].sum(1) - 1]
        assert relative_error(model(**packed)[:-2, 0], logits[:, 5] - logits[:, 9]) < 1e-5
    with pytest.raises(UserError, match="no head for masked words"):
        source.build(source.config.with_head("masked_lm"))


def test_a_decoders_classifier_passes_over_padding_tokens_at_the_end_of_a_text(tmp_path):
    theirs, (padded, packed) = saved(tmp_path, "Qwen3"), both_batches(pad=0)
    padded["input_ids"][0, 9:] = padded["input_ids"][1] = packed["input_ids"][9:15] = 0
    assert relative_error(Pretrained.find(tmp_path).load("classify")(**packed)[:-2], theirs(**padded).logits) < 1e-5


def test_a_classifier_is_kept_only_for_the_same_kind_of_head_and_when_asked(tmp_path):
    theirs = saved(tmp_path, "ModernBert")
    source = Pretrained.find(tmp_path)

    def is_kept(head, labels, **arguments):
        model, _ = source.build(source.config.with_head(head, labels), **arguments)
        return torch.equal(model.classifier.weight[:2], theirs.classifier.weight)

    assert is_kept("classify", "ab")
    assert not is_kept("classify", "ab", keep_head=False)
    assert not is_kept("classify", "abc")
    assert not is_kept("tag", "ab")
    with pytest.raises(UserError, match="has no classifier of tokens"):
        source.load("tag")


@pytest.mark.parametrize("family", ["Bert", "Roberta", "DistilBert", "MPNet"])
def test_the_tables_grow_with_a_notice_and_keep_what_was_trained(tmp_path, family):
    theirs = saved(tmp_path, family, "ForMaskedLM", max_position_embeddings=13)
    source = Pretrained.find(tmp_path)
    model, imported = source.build(replace(source.config.with_length(30), vocab_size=70))
    positions, words = notices(imported, "source")
    assert f"from {source.config.max_length} to 30 positions" in positions
    assert "from 50 to 70 tokens" in words
    padded, packed = both_batches()
    assert relative_error(our_results(model.eval(), packed)[:, :VOCABULARY], their_results(theirs, padded)) < 1e-5
    padded, packed = both_batches([30])
    grown = export(model, source, {}, tmp_path / "out")
    assert relative_error(our_results(model, packed), their_results(grown, padded)) < 1e-5


def test_mpnet_takes_many_short_sequences_beside_one_beyond_its_last_bucket(tmp_path):
    theirs = saved(tmp_path, "MPNet", "Model")
    padded, packed = both_batches([140, *[3] * 9, 139, 1, 20])
    assert (
        relative_error(our_results(Pretrained.find(tmp_path).load("none"), packed), their_results(theirs, padded))
        < 1e-5
    )


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_each_family_drops_out_in_training_alone_and_follows_new_rates(tmp_path, family):
    saved(tmp_path, family, "Model", dropout=0.3)
    config, packed = Pretrained.find(tmp_path).config, both_batches()[1]

    def varies(model):
        return not torch.equal(model(**packed), model(**packed))

    assert varies(build_model(config))
    assert not varies(build_model(config).eval())
    assert not varies(build_model(config.with_dropout(attention=0.0, hidden=0.0)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "fields"), [("ModernBert", {"classifier_pooling": "mean"}), ("MPNet", {}), ("Esm", {})]
)
def test_a_classifier_replays_in_a_cuda_graph_on_other_lengths(tmp_path, family, fields):
    saved(tmp_path, family, **fields)
    model = Pretrained.find(tmp_path).load("classify").cuda()
    static, other = (both_batches(lengths, "cuda")[1] for lengths in [(11, 4, 7), (5, 11, 6)])

    def step(batch):
        logits = model(**batch)
        return logits.detach(), *torch.autograd.grad(logits.sin().sum(), [model.words])

    expected, graph = step(other), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = step(static)
    for name in ("input_ids", "position_ids", "cu_seqlens"):
        static[name].copy_(other[name])
    graph.replay()
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("NomicBert", {"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "rope scaling .*dynamic"),
        ("Gte", {"rope_scaling": {"type": "ntk", "factor": 8}}, "rope scaling .*ntk"),
        ("EuroBert", {"partial_rotary_factor": 0.5}, "partial rotation"),
        ("EuroBert", {"num_key_value_heads": 3}, "num_key_value_heads must divide"),
        ("Qwen3", {"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "rope scaling .*yarn"),
        ("Qwen3", {"is_causal": False}, "is_causal"),
        ("DebertaV2", {"conv_kernel_size": 3}, "conv_kernel_size"),
        ("DebertaV2", {"share_att_key": False}, "share_att_key"),
        ("DebertaV2", {"pos_att_type": "c2p"}, "pos_att_type"),
        ("DebertaV2", {"relative_attention": False}, "relative_attention"),
        ("DebertaV2", {"embedding_size": 16}, "embedding_size"),
        ("ModernBert", {"rope_scaling": {"rope_type": "yarn"}}, "rope scaling .*yarn"),
        ("ModernBert", {"hidden_activation": "relu"}, "hidden_activation must be one of .* got relu"),
        ("ModernBert", {"layer_types": ["full_attention"]}, "layer_types must be a list of .* 2 names"),
        ("ModernBert", {"classifier_pooling": "max"}, "classifier_pooling"),
        ("ModernBert", {"decoder_bias": "false"}, "decoder_bias must be true or false"),
        ("Esm", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("Bert", {"id2label": {"1": "a", "2": "b"}}, "id2label"),
        ("ViT", {}, "model_type must be one of .* got vit"),
    ],
)
def test_a_variant_that_the_layer_cannot_compute_is_refused_by_name(tmp_path, family, changes, message):
    saved(tmp_path, family, "Model" if family == "ViT" else "ForSequenceClassification")
    edit_config(tmp_path, **changes)
    with pytest.raises(UserError, match=message):
        Pretrained.find(tmp_path)

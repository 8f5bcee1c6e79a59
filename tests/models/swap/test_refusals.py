"""What the fused layer cannot do faithfully is refused by name, and a refused swap changes nothing."""

import pytest
import torch
import torch.nn.utils.prune
import transformers
from transformers.models.bert.modeling_bert import BertLayer

import bert_engine
from tests.models.swap.models import batch, outline, tiny


def assert_refused(model, reason, error=ValueError, **arguments):
    before = outline(model)
    with pytest.raises(error, match=reason):
        bert_engine.replace_layers(model, **arguments)
    assert outline(model) == before


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"is_decoder": True}, "is_decoder"),
        ({"is_decoder": True, "add_cross_attention": True}, "cross-attention"),
        ({"hidden_act": "mish"}, "Mish"),
        ({"output_attentions": True, "attn_implementation": "eager"}, "output_attentions"),
        ({"attn_implementation": "flex_attention"}, "flex_attention"),
    ],
)
def test_configs(fields, reason):
    assert_refused(tiny(head="Model", **fields), reason)


@pytest.mark.parametrize(
    ("family", "fields", "reason"),
    [
        ("ModernBert", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "rope scaling .*linear"),
        ("ModernBert", {"hidden_activation": "gelu_new"}, "NewGELUActivation as a gate"),
        ("NomicBert", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope scaling .*dynamic"),
        ("Gte", {"partial_rotary_factor": 0.5}, "partial rotation"),
        ("Qwen3", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}, "rope scaling .*yarn"),
        ("Qwen3", {"is_causal": False}, "without its causal mask"),
        ("DebertaV2", {"conv_kernel_size": 3}, "conv_kernel_size"),
        ("DebertaV2", {"share_att_key": False}, "share_att_key"),
        ("DebertaV2", {"pos_att_type": "p2c"}, "pos_att_type"),
        ("DebertaV2", {"relative_attention": False}, "relative_attention"),
        ("MegatronBert", {"is_decoder": True}, "is_decoder"),
    ],
)
def test_variants_of_the_other_families(family, fields, reason):
    assert_refused(tiny(family, "Model", **fields), reason)


def test_a_rotary_layer_apart_from_its_model():
    model = tiny("ModernBert", "Model")
    assert_refused(model.layers, "rotary layer outside")
    with pytest.raises(ValueError, match="rotary layer from outside"):
        bert_engine.replace_layers(model).layers[0](torch.randn(1, 3, 32))


def test_unknown_architectures():
    gpt = transformers.GPT2Model(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1, vocab_size=8))
    assert_refused(gpt, "GPT2Model")
    assert_refused(torch.nn.ModuleList([tiny(), gpt]), "GPT2Model.*Pass the part")
    assert_refused(torch.nn.Linear(2, 2), "Linear")
    assert_refused(tiny().double(), "float64")


def test_a_subclass_of_the_layer():
    class OwnLayer(BertLayer):
        pass

    model = tiny()
    model.bert.encoder.layer[1] = OwnLayer(model.config)
    assert_refused(model, "OwnLayer")


def test_bad_arguments():
    assert_refused(tiny(), "skip_padding", skip_padding="yes")
    assert_refused(tiny(), "gelu_checkpoints", TypeError, gelu_checkpoints=True)
    with pytest.raises(TypeError, match="got str"):
        bert_engine.replace_layers("bert-base-uncased")


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda layer: layer.intermediate.register_forward_hook(print), "hook.*intermediate"),
        (lambda layer: layer.attention.self.register_full_backward_hook(print), "hook.*attention.self"),
        (lambda layer: torch.nn.utils.prune.identity(layer.output.dense, "weight"), "hook.*output.dense"),
        (lambda layer: torch.nn.utils.parametrizations.weight_norm(layer.output.dense), "ParametrizedLinear"),
        (lambda layer: setattr(layer.output, "forward", print), "patched forward"),
        (lambda layer: setattr(layer, "output", torch.nn.Sequential(layer.output)), "Sequential at output"),
        (lambda layer: setattr(layer.output.LayerNorm, "eps", 0.1), "eps"),
        (lambda layer: setattr(layer.attention.self, "scaling", 1.0), "scaling"),
    ],
)
def test_edits_inside_a_layer_before_and_after_the_swap(edit, reason):
    before, after = tiny(), bert_engine.replace_layers(tiny())
    for model in (before, after):
        edit(model.bert.encoder.layer[1])
    assert_refused(before, reason)
    with pytest.raises(ValueError, match=reason):
        after(**batch())


@pytest.mark.parametrize("family", ["Bert", "DistilBert", "ViT", "MegatronBert", "MPNet", "ModernBert", "Esm"])
def test_output_attentions(family):
    model = bert_engine.replace_layers(tiny(family, "Model", attn_implementation="eager"))
    inputs = {"pixel_values": torch.randn(1, 3, 12, 12)} if family == "ViT" else batch("Model")
    with pytest.raises(ValueError, match="output_attentions"):
        model(**inputs, output_attentions=True)
    model.config.output_attentions = True
    with pytest.raises(ValueError, match="output_attentions"):
        model(**inputs)


@pytest.mark.parametrize("name", ["past_key_values", "is_causal"])
def test_a_decoders_arguments(name):
    model = bert_engine.replace_layers(tiny(head="Model"))
    with pytest.raises(ValueError, match=name):
        model(**batch("Model"), **{name: name == "is_causal" or transformers.DynamicCache()})

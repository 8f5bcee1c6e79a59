"""TransformerConfig and create_layer."""

import dataclasses
import json

import numpy as np
import pytest
import torch

import bert_engine

SIZES = {"hidden_size": 16, "heads": 2}


def test_the_defaults_are_berts():
    config = bert_engine.TransformerConfig(**SIZES)
    assert (config.intermediate_size, config.activation, config.pre_layer_norm) == (64, "gelu", False)
    assert (config.attn_dropout_ratio, config.hidden_dropout_ratio, config.layer_norm_eps) == (0.1, 0.1, 1e-12)


def test_it_is_keyword_only_and_immutable():
    with pytest.raises(TypeError):
        bert_engine.TransformerConfig(16, 2)
    with pytest.raises(dataclasses.FrozenInstanceError):
        bert_engine.TransformerConfig(**SIZES).heads = 4


def test_a_subclass_may_add_fields():
    named = dataclasses.make_dataclass(
        "Named", [("name", str, "")], bases=(bert_engine.TransformerConfig,), frozen=True
    )
    assert bert_engine.create_layer(named(**SIZES, name="first")).config.name == "first"


def test_values_of_numpy_torch_and_our_enum_are_taken_as_meant():
    given = {"hidden_size": np.int64(16), "dtype": torch.bfloat16, "activation": bert_engine.Activation.ReLU}
    layer = bert_engine.create_layer({**SIZES, **given})
    assert layer.config == bert_engine.TransformerConfig(**SIZES, dtype="bf16", activation="relu")
    assert layer.norm_w.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("heads", 3),
        ("heads", 0),
        ("heads", True),
        ("hidden_size", 16.5),
        ("hidden_size", None),
        ("intermediate_size", -1),
        ("batch_size", 0),
        ("attn_dropout_ratio", 1.0),
        ("hidden_dropout_ratio", -0.1),
        ("hidden_dropout_ratio", float("nan")),
        ("layer_norm_eps", float("inf")),
        ("activation", "gleu"),
        ("dtype", torch.float64),
        ("pre_layer_norm", "maybe"),
        ("norm", "batch"),
        ("mlp_bias", 2),
        ("rotary_theta", 0),
        ("rotary_theta", float("inf")),
        ("window", -1),
        ("window", 2.5),
        ("window", True),
    ],
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"{name} must be .*; got"):
        bert_engine.TransformerConfig(**{**SIZES, name: value})


def test_rotary_positions_need_an_even_head_size():
    with pytest.raises(ValueError, match="rotary_theta must be None for the odd head size 7"):
        bert_engine.TransformerConfig(hidden_size=14, heads=2, rotary_theta=10000)


def test_a_files_text_is_read_by_each_fields_rule():
    given = {"window": "6.4e1", "rotary_theta": "1e4", "norm": " RMS", "mlp_bias": "off"}
    expected = bert_engine.TransformerConfig(**SIZES, window=64, rotary_theta=10000, norm="rms", mlp_bias=False)
    assert bert_engine.create_layer({**SIZES, **given}).config == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("layer.yaml", "\ufeffhidden_size: 1_6\r\nheads: 2\r\nlayer_norm_eps: 1e-5\r\npre_layer_norm: yes\r\n"),
        ("layer.json", json.dumps({**SIZES, "layer_norm_eps": 1e-5, "pre_layer_norm": True, "batch_size": None})),
    ],
)
@pytest.mark.parametrize("as_path", [str, lambda path: path])
def test_from_a_file(tmp_path, name, text, as_path):
    (tmp_path / name).write_bytes(text.encode())
    expected = bert_engine.TransformerConfig(**SIZES, layer_norm_eps=1e-5, pre_layer_norm=True)
    assert bert_engine.create_layer(as_path(tmp_path / name)).config == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hidden_size: 16\nhaeds: 2", "unknown key haeds; did you mean heads"),
        ("hidden_size: 16", "heads is required"),
        ("hidden_size: 16\nheads: 2\nheads: 4", "heads"),
        ("hidden_size: 16\nheads: two", "heads must be a whole number; got 'two'"),
        ("hidden_size: 16\nheads: [2]", "heads must be a whole number"),
        ("hidden_size: 16\nheads: 2\nfp16: true", "DeepSpeedTransformerConfig"),
        ("- 16", "key: value|mapping"),
        (None, "[Nn]o such file|cannot read|not exist"),
    ],
)
def test_a_bad_file_is_refused_with_its_name(tmp_path, text, message):
    path = tmp_path / "layer.yaml"
    if text is not None:
        path.write_text(text)
    with pytest.raises(ValueError, match=message) as refusal:
        bert_engine.create_layer(path)
    assert "layer.yaml" in str(refusal.value)


@pytest.mark.parametrize("key", ["fp16", "seed", "local_rank"])
def test_a_mapping_with_deepspeeds_keys_is_pointed_to_its_class(key):
    with pytest.raises(ValueError, match=f"{key}.*DeepSpeedTransformerConfig"):
        bert_engine.create_layer({**SIZES, key: 0})


def test_what_is_no_config():
    with pytest.raises(TypeError, match="got int"):
        bert_engine.create_layer(16)
    with pytest.raises(TypeError, match="create_layer"):
        bert_engine.TransformerLayer(SIZES)

"""DeepSpeed's config and layer."""

import copy
import json
import pickle

import pytest
import torch

import bert_engine
from bert_engine.compat.deepspeed import DeepSpeedTransformerConfig, DeepSpeedTransformerLayer
from tests.layer.reference import assert_same_to_rounding, make_layer, reference, results_of

SIZES = {"hidden_size": 64, "heads": 2}


def make(**fields):
    return DeepSpeedTransformerLayer(DeepSpeedTransformerConfig(**SIZES, **fields))


def test_the_arguments_have_deepspeeds_order_and_defaults():
    defaults = {
        "batch_size": -1, "hidden_size": -1, "intermediate_size": -1, "heads": -1, "attn_dropout_ratio": -1,
        "hidden_dropout_ratio": -1, "num_hidden_layers": -1, "initializer_range": -1, "layer_norm_eps": 1e-12,
        "local_rank": -1, "seed": -1, "fp16": False, "pre_layer_norm": True, "normalize_invertible": False,
        "gelu_checkpoint": False, "adjust_init_range": True, "attn_dropout_checkpoint": False,
        "stochastic_mode": False, "return_tuple": False, "training": True,
    }  # fmt: skip
    assert vars(DeepSpeedTransformerConfig()).items() >= defaults.items()
    in_order = DeepSpeedTransformerConfig(*range(1, 21))
    assert [getattr(in_order, name) for name in defaults] == list(range(1, 21))
    assert DeepSpeedTransformerConfig(**SIZES).intermediate_size == 256
    assert DeepSpeedTransformerConfig().test_gemm is False


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_from_json_file(tmp_path, encoding):
    path = tmp_path / "config.json"
    path.write_text(json.dumps({**SIZES, "fp16": True, "vocab_size": 99}), encoding)
    config = DeepSpeedTransformerConfig.from_json_file(path)
    assert (config.intermediate_size, config.vocab_size) == (256, 99)
    assert DeepSpeedTransformerLayer(config).attn_ow.dtype == torch.float16


def test_bad_configs(tmp_path):
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(ValueError, match=r"config\.json is not JSON"):
        DeepSpeedTransformerConfig.from_json_file(tmp_path / "config.json")
    with pytest.warns(UserWarning, match="did you mean pre_layer_norm"):
        DeepSpeedTransformerConfig.from_dict({"pre_layernorm": False})
    with pytest.raises(ValueError, match="hidden_size must be greater than 0; got -1"):
        DeepSpeedTransformerLayer(DeepSpeedTransformerConfig())
    with pytest.raises(ValueError, match="fp16 must be True or False"):
        make(fp16="false")


def test_the_config_may_be_filled_in_afterwards_and_create_layer_takes_it():
    config = DeepSpeedTransformerConfig()
    config.hidden_size, config.heads, config.test_gemm, config.gelu_checkpoint = 64, 2, True, True
    layer = bert_engine.create_layer(config)
    assert isinstance(layer, DeepSpeedTransformerLayer)
    assert layer.config is config
    ours = layer._handle.config
    assert (ours.intermediate_size, ours.test_gemm, ours.gelu_checkpoint) == (256, True, True)


@pytest.mark.parametrize("fields", [{}, {"pre_layer_norm": False}])
def test_a_state_dict_loads_into_a_pre_ln_layer_with_the_tanh_gelu(device, fields):
    source = make_layer(device, **SIZES, activation="gelu_tanh", **{"pre_layer_norm": True, **fields})
    layer = make(**fields).to(device)
    layer.load_state_dict(source.state_dict())
    x, mask = torch.randn(2, 9, 64, device=device), torch.zeros(2, 1, 1, 9, device=device)
    mask[0, ..., 5:] = -10000
    expected = results_of(source, x, run=lambda x: reference(source.config, list(source.parameters()), x, mask))
    assert_same_to_rounding(results_of(layer, x, mask), expected, x.dtype)


@pytest.mark.parametrize(("adjust", "divisor"), [(True, 4), (False, 1)])
def test_adjust_init_range(adjust, divisor):
    layer = make(num_hidden_layers=8, initializer_range=0.1, adjust_init_range=adjust)
    deviations = [weight.std().item() for weight in (layer.attn_qkvw, layer.inter_w, layer.attn_ow, layer.output_w)]
    assert deviations == pytest.approx([0.1, 0.1, 0.1 / divisor, 0.1 / divisor], rel=0.05)


def test_seed_concerns_dropout_alone():
    def layer_with(seed):
        torch.manual_seed(0)
        return make(seed=seed, hidden_dropout_ratio=0.5)

    x = torch.randn(1, 4, 64)
    assert torch.equal(layer_with(1).attn_ow, layer_with(2).attn_ow)
    assert not torch.equal(make(seed=1).attn_ow, make(seed=1).attn_ow)
    assert torch.equal(layer_with(1)(x), layer_with(1)(x))
    assert not torch.equal(layer_with(1)(x), layer_with(2)(x))


def test_training_and_return_tuple():
    layer, x = make(hidden_dropout_ratio=0.5, training=False, return_tuple=True), torch.randn(1, 4, 64)
    (output,) = layer(x)
    assert torch.equal(layer(x)[0], output)
    assert not torch.equal(layer.train()(x)[0], output)


def eight(weights):
    return [*weights[0].chunk(3), *weights[1:]]


@pytest.mark.parametrize("fp16", [False, True])
def test_initial_weights_and_biases_keep_the_qkv_biases(device, fp16):
    source = make_layer(device, **SIZES)
    source.inter_w.requires_grad_(False)
    given = list(source.parameters())
    layer = DeepSpeedTransformerLayer(
        DeepSpeedTransformerConfig(**SIZES, fp16=fp16), eight(given[::2]), eight(given[1::2])
    )
    for ours, theirs in zip(layer.parameters(), given, strict=True):
        assert torch.equal(ours, theirs.half() if fp16 else theirs)
        assert ours.requires_grad == theirs.requires_grad


def test_bad_initial_weights():
    config, given = DeepSpeedTransformerConfig(**SIZES), list(make().parameters())
    with pytest.raises(ValueError, match=r"initial_biases must hold eight tensors.*got None"):
        DeepSpeedTransformerLayer(config, eight(given[::2]))
    with pytest.raises(ValueError, match=r"the query tensor of initial_weights must be \[64, 64\]; got \[64\]"):
        DeepSpeedTransformerLayer(config, eight(given[1::2]), eight(given[::2]))


@pytest.mark.parametrize(
    "name",
    [
        "head_mask",
        "layer_head_mask",
        "encoder_hidden_states",
        "encoder_attention_mask",
        "past_key_value",
        "output_attentions",
    ],
)
def test_hugging_faces_arguments_are_refused_only_if_they_ask_for_something(name):
    layer, x = make(), torch.randn(1, 4, 64)
    assert torch.equal(layer(x, None, [None, None], None, None, None, None, False), layer(x))
    with pytest.raises(ValueError, match=name):
        layer(x, **{name: name == "output_attentions" or x})


def test_grads_gets_each_gradient_of_that_call_by_deepspeeds_name(device):
    layer, x, grads = make().to(device), torch.randn(2, 4, 64, device=device), []
    layer(x, grads=grads).sin().sum().backward()
    names = ["V_W", "V_B", "O_W", "O_B", "N2_W", "N2_B", "int_W", "int_B", "out_W", "out_B", "norm_W", "norm_B"]
    expected = {
        name: p.grad[128 * name.startswith("V") :].clone() for name, p in zip(names, layer.parameters(), strict=True)
    }
    layer(x).sum().backward()
    with torch.no_grad():
        layer(x, grads=grads)
    assert len(grads) == 12
    torch.testing.assert_close({name: gradient for gradient, name in grads}, expected, rtol=0, atol=0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_copies(duplicate):
    layer, x = make(seed=3, hidden_dropout_ratio=0.5), torch.randn(1, 4, 64)
    assert torch.equal(results_of(duplicate(layer), x)[0], results_of(layer, x)[0])


def test_compiles():
    layer, x = make(seed=3, hidden_dropout_ratio=0.5), torch.randn(1, 4, 64)
    fast = torch.compile(layer, fullgraph=True, backend="eager")
    assert torch.equal(results_of(layer, x, run=fast)[0], results_of(layer, x)[0])


@pytest.mark.gpu
def test_local_rank_selects_the_gpu():
    last = torch.cuda.device_count() - 1
    with torch.cuda.device(0):
        assert make(local_rank=last).cuda().attn_ow.device.index == last

"""ModernBERT from a run's keys, and from each spelling of its config."""

import math

import pytest
import torch

from bert_engine.models.build import build_model
from bert_engine.models.config import LocalAttention
from bert_engine.models.huggingface.hf_weights import as_hugging_face
from bert_engine.models.huggingface.pretrained import Pretrained
from bert_engine.models.keys import DEFAULTS, config_from_keys, keys_of
from bert_engine.support.errors import UserError
from tests.models.families import VOCABULARY, both_batches, edit_config, saved
from tests.models.swap.models import relative_error
from tests.models.test_families import export

SMALL = {"family": "modernbert", "hidden_size": 64, "heads": 2, "num_hidden_layers": 4}
OLD_KEYS = ("global_attn_every_n_layers", "global_rope_theta", "local_rope_theta")


def new_config(**keys):
    return config_from_keys(keys, VOCABULARY, {"pad": 0, "cls": 1, "sep": 2})


def test_the_defaults_are_those_of_the_published_base_model():
    config = new_config(family="modernbert")
    assert keys_of(config) == {**DEFAULTS["modernbert"], "family": "modernbert", "intermediate_size": 1152}
    assert config.local.layers[:5] == (1, 2, 4, 5, 7)


def test_a_new_model_exports_with_our_loss_and_gradients_and_is_read_back_in_either_spelling(tmp_path, device):
    keys = {"window": 2, "global_every": 2, "rotary_theta": 50.0, "local_rotary_theta": 7.0, "initializer_range": 0.2}
    ours = build_model(new_config(**SMALL, **keys)).to(device)
    theirs = export(ours, None, {}, folder := tmp_path / "model").to(device)
    assert type(theirs).__name__ == "ModernBertForMaskedLM"
    assert (theirs.config.cls_token_id, theirs.config.sep_token_id) == (1, 2)

    padded, packed = both_batches(device=device)
    keep = padded["attention_mask"].bool()
    labels = padded["input_ids"].masked_fill(~keep | (torch.rand_like(keep, dtype=torch.float) < 0.6), -100)
    masked = (labels[keep] >= 0).nonzero()[:, 0]
    losses = (
        ours(masked_positions=masked, labels=labels[keep][masked], **packed).loss,
        theirs(**padded, labels=labels).loss,
    )
    torch.testing.assert_close(*losses)
    sum(losses).backward()
    gradients = as_hugging_face({name: p.grad for name, p in ours.named_parameters()}, ours.config)
    assert max(relative_error(gradients[name], p.grad) for name, p in theirs.named_parameters()) < 1e-4

    written = (folder / "config.json").read_text()
    for without in (OLD_KEYS, ("layer_types", "rope_parameters")):
        (folder / "config.json").write_text(written)
        edit_config(folder, without)
        assert Pretrained.find(folder).config == ours.config
    assert ours.config.local == LocalAttention((1, 3), 2, 7.0)


def test_an_old_config_without_a_local_theta_uses_the_global_one(tmp_path):
    saved(tmp_path, "ModernBert", "ForMaskedLM")
    edit_config(tmp_path, ["rope_parameters"], global_rope_theta=500, local_rope_theta=None)
    assert Pretrained.find(tmp_path).config.local.rotary_theta == 500


def test_the_initial_weights_are_truncated_and_smaller_where_they_write_to_the_residual():
    model, residual = build_model(new_config(**SMALL)), 0.02 / math.sqrt(2 * 4)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 2:
            std = residual if name.endswith(("attn_ow", "output_w", "head.weight")) else 0.02
            drawn = parameter[:VOCABULARY] if name == "words" else parameter
            assert drawn.abs().max() <= 2 * std * (1 + 1e-6), name
            assert drawn.std().item() == pytest.approx(0.88 * std, rel=0.05), name
    assert [name for name, p in model.named_parameters() if p.dim() == 1 and not p.any()] == ["word_bias"]
    assert [layer.norm_w is None for layer in model.layers] == [True, False, False, False]


def test_the_residual_is_fp32_under_autocast_and_the_last_norm_sees_the_masked_rows_alone(device):
    model, seen = build_model(new_config(**SMALL)).to(device), []
    model.norm.register_forward_hook(
        lambda module, args, output: seen.append((args[0].dtype, output.dtype, len(output)))
    )
    with torch.autocast(device.type, torch.bfloat16):
        model.logits(torch.ones(2, 9, dtype=torch.long, device=device), torch.arange(3, device=device))
    assert seen == [(torch.float32, torch.bfloat16, 3)]


@pytest.mark.parametrize("keys", [{"activation": "gelu"}, {"pre_layer_norm": False}, {"next_sentence": True}])
def test_what_a_modernbert_cannot_have_is_refused_by_its_key(keys):
    with pytest.raises(UserError, match=f"model.{next(iter(keys))}"):
        new_config(**SMALL, **keys)

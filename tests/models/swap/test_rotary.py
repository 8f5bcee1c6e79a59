"""Swapped models whose results depend on the distances between tokens."""

import copy
import inspect

import pytest
import torch

import bert_engine
from tests.models.swap.models import assert_same, batch, outline, relative_error, skips_padding, tiny, with_swapped

ROTARY = ["ModernBert", "Esm", "NomicBert", "Gte", "EuroBert", "Qwen3"]


@pytest.mark.parametrize("case", ["no mask", "full", "hole", "left", "own positions", "shared positions", "restarts"])
@pytest.mark.parametrize("family", [*ROTARY, "MPNet", "DebertaV2"])
def test_masks_and_positions_mean_what_they_do_in_transformers(device, family, case):
    inputs = batch("Model", left=case == "left")
    keep = inputs["attention_mask"]
    inputs |= {
        "no mask": {"attention_mask": None},
        "full": {"attention_mask": torch.ones_like(keep)},
        "hole": {"attention_mask": keep * (torch.arange(11) % 4 != 1)},
        "own positions": {"position_ids": torch.randint(1, 4, keep.shape).cumsum(1)},
        "shared positions": {"position_ids": 3 * torch.arange(11)[None]},
        "restarts": {"attention_mask": None, "position_ids": (torch.arange(11) % 6).expand(3, 11)},
    }.get(case, {})
    inputs = {name: None if tensor is None else tensor.to(device) for name, tensor in inputs.items()}
    original, swapped = with_swapped(tiny(family, "Model").to(device), skip_padding=True)
    if case == "left" and hasattr(original, "pooler"):  # It would read a padded row.
        original.pooler = swapped.pooler = None
    assert_same(original, swapped, inputs)


@pytest.mark.parametrize("form", ["tensor", "by layer type"])
def test_a_mask_that_is_spelt_out_replaces_the_window(form):
    mask, inputs = torch.randn(3, 1, 11, 11), batch()
    masks = mask if form == "tensor" else {"full_attention": None, "sliding_attention": mask}
    models = with_swapped(tiny("ModernBert"))
    assert_same(*models, {**inputs, "attention_mask": masks})
    assert_same(*models, inputs)


def test_a_padded_query_whose_whole_window_is_masked_is_finite_and_reaches_no_real_row(device):
    original, swapped = with_swapped(tiny("ModernBert", "Model").to(device), skip_padding=False)
    inputs = batch("Model", lengths=(30, 2), device=device)
    assert swapped(**inputs)[0].isfinite().all()
    assert_same(original, swapped, inputs)


@pytest.mark.parametrize(
    "fields",
    [
        dict.fromkeys(["attention_bias", "mlp_bias", "norm_bias", "classifier_bias"], True),
        {"classifier_pooling": "mean", "hidden_activation": "silu", "local_attention": 7},
        {"layer_types": ["sliding_attention", "full_attention"], "global_rope_theta": 5.0, "local_rope_theta": 20.0},
    ],
)
def test_other_modernberts(fields):
    original, swapped = with_swapped(tiny("ModernBert", **fields))
    assert_same(original, swapped, batch())
    assert skips_padding(swapped, batch())


@pytest.mark.parametrize("implementation", ["eager", "flex_attention", "flash_attention_2"])
def test_modernbert_with_whichever_attention_it_was_loaded(implementation):
    original = tiny("ModernBert")
    swapped = copy.deepcopy(original)
    swapped.config._attn_implementation = implementation
    assert_same(original, bert_engine.replace_layers(swapped), batch())
    assert_same(original, swapped, {**batch(), "attention_mask": None})


def test_question_answering_reads_padded_rows_far_from_any_real_one(device):
    model = tiny("ModernBert", "ForQuestionAnswering").to(device)
    assert_same(*with_swapped(model), batch("ForQuestionAnswering", lengths=(20, 4, 7), device=device))


def test_sequences_flattened_for_flash_attention_stay_apart():
    original, swapped = with_swapped(tiny("ModernBert", "Model"))
    swapped.config._attn_implementation = "flash_attention_2"
    inputs = batch("Model")
    keep, offsets = inputs["attention_mask"].bool(), torch.tensor([0, 11, 15, 22], dtype=torch.int32)
    flat = {"input_ids": inputs["input_ids"][keep][None], "position_ids": torch.arange(11).expand(3, 11)[keep][None]}
    found = swapped(**flat, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets, max_length_q=11, max_length_k=11)[0]
    assert relative_error(found[0], original(**inputs)[0][keep]) < 1e-5
    with pytest.raises(ValueError, match="cu_seq_lens_q"):
        swapped(**flat)


def test_esm_rotates_by_the_frequencies_that_it_stores():
    model = tiny("Esm", "Model")
    next(buffer for name, buffer in model.named_buffers() if name.endswith("inv_freq")).mul_(1.1)
    assert_same(*with_swapped(model), batch("Model"))


def test_the_residual_stays_fp32_under_autocast(device):
    model, inputs = tiny("ModernBert", "Model").to(device), batch("Model", device=device)
    model.embeddings.norm.weight.detach().mul_(4000)  # where bf16 would lose all that a layer adds
    model.final_norm = torch.nn.Identity()
    original, swapped = with_swapped(model)
    original.layers, swapped.layers = original.layers[1:], swapped.layers[1:]
    before = model.embeddings(inputs["input_ids"])[0]
    with torch.autocast(device.type, torch.bfloat16):
        added = swapped(**inputs)[0][0] - before
    assert relative_error(added, original(**inputs)[0][0] - before) < 0.05


@pytest.mark.parametrize(
    ("family", "key", "silenced", "varies"),
    [
        ("ModernBert", "mlp_dropout", "mlp.Wo.weight", False),
        ("ModernBert", "mlp_dropout", "attn.Wo.weight", True),
        ("ModernBert", "attention_dropout", "attn.Wo.weight", True),
    ],
)
def test_dropout_is_before_the_feed_forward_output_and_after_the_attention_output(family, key, silenced, varies):
    """With a projection's weight at zero, only a dropout that comes after its bias can show."""
    inputs = batch("Model")
    for model in with_swapped(tiny(family, "Model", attention_bias=True, mlp_bias=True, **{key: 0.5})):
        for layer in model.layers:
            layer.get_parameter(silenced).detach().zero_()
        assert torch.equal(model(**inputs)[0], model(**inputs)[0]) != varies


@pytest.mark.parametrize("family", ["ModernBert", "Esm"])
def test_a_swapped_bare_model_keeps_its_signature_and_its_ways_of_being_called(family):
    original, swapped = with_swapped(tiny(family, "Model"))
    assert inspect.signature(swapped.forward) == inspect.signature(original.forward)
    inputs = batch("Model")
    ids, keep = inputs.values()
    expected = original(**inputs)[0] * keep[..., None]
    for output in (swapped(ids, keep), swapped.forward(**inputs), swapped(**inputs, return_dict=False)):
        assert relative_error(output[0], expected) < 1e-5
    assert_same(original, swapped, {"inputs_embeds": torch.randn(3, 11, 32), "attention_mask": keep})
    assert outline(bert_engine.restore_layers(bert_engine.replace_layers(swapped))) == outline(original)


def test_one_of_transformers_own_layers_among_ours_gets_its_mask():
    original, swapped = with_swapped(tiny("ModernBert"))
    swapped.model.layers[1] = copy.deepcopy(original.model.layers[1])
    assert_same(original, swapped, batch())

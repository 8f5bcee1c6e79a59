"""A swapped Qwen3, which is causal and is often padded on the left."""

import pytest
import torch

from tests.models.swap.models import assert_same, batch, skips_padding, tiny, with_swapped


@pytest.mark.parametrize("head", ["Model", "ForSequenceClassification"])
def test_left_padding_is_skipped(device, head):
    original, swapped = with_swapped(tiny("Qwen3", head).to(device))
    inputs = batch(head, lengths=(70, 4, 31), device=device, left=True)
    assert_same(original, swapped, inputs)
    assert skips_padding(swapped, inputs)


@pytest.mark.parametrize("left", [False, True])
def test_the_next_tokens_logits_and_loss(device, left):
    inputs = batch("Model", device=device, left=left)
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    assert_same(*with_swapped(tiny("Qwen3", "ForCausalLM").to(device)), inputs)


def test_a_classifier_whose_padding_id_is_another_reads_a_padded_row():
    original, swapped = with_swapped(tiny("Qwen3", pad_token_id=2))
    assert_same(original, swapped, batch())
    assert not skips_padding(swapped, batch())


def test_a_sliding_window_and_biases():
    fields = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1, "attention_bias": True}
    assert_same(*with_swapped(tiny("Qwen3", **fields)), batch())


def test_without_a_cache_positions_that_start_again_part_the_sequences():
    inputs = {"input_ids": torch.randint(3, 50, (2, 11)), "position_ids": (torch.arange(11) % 6)[None]}
    assert_same(*with_swapped(tiny("Qwen3", "Model")), {**inputs, "use_cache": False})


def test_a_mask_that_is_spelt_out_replaces_the_causal_one():
    assert_same(*with_swapped(tiny("Qwen3")), {**batch(), "attention_mask": torch.randn(3, 1, 11, 11)})


def test_generating_with_a_cache_is_refused_and_works_without():
    original, swapped = with_swapped(tiny("Qwen3", "ForCausalLM").eval())
    inputs = {**batch("Model", left=True), "max_new_tokens": 3}
    with pytest.raises(ValueError, match="cache for generating"):
        swapped.generate(**inputs)
    assert torch.equal(swapped.generate(**inputs, use_cache=False), original.generate(**inputs))

"""A swapped DeBERTa, whose layers share a table of relative positions."""

import copy

import pytest
import torch

import bert_engine
from tests.models.swap.models import assert_same, batch, outline, relative_error, skips_padding, tiny, with_swapped

V3 = {"position_buckets": 256, "max_relative_positions": -1}


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("head", ["ForSequenceClassification", "ForQuestionAnswering"])
def test_heads_that_read_padded_rows_get_transformers_own(device, head, left):
    assert_same(*with_swapped(tiny("DebertaV2", head).to(device)), batch(head, device=device, left=left))


def test_the_published_buckets_beyond_their_reach(device):
    original, swapped = with_swapped(tiny("DebertaV2", "Model", **V3, num_hidden_layers=1).to(device))
    assert_same(original, swapped, batch("Model", lengths=(700, 130), device=device))


def test_hidden_states_come_when_asked_for_and_padding_is_skipped():
    original, swapped = with_swapped(tiny("DebertaV2", "Model"))
    inputs = batch("Model")
    keep = inputs["attention_mask"].bool()
    assert swapped(**inputs).hidden_states is None
    assert skips_padding(swapped, inputs)
    found, expected = (model(**inputs, output_hidden_states=True, return_dict=False) for model in (swapped, original))
    assert len(found) == len(expected)
    for ours, theirs in zip(found[1], expected[1], strict=True):
        assert relative_error(ours[keep], theirs[keep]) < 1e-5
    assert_same(original, swapped, {"inputs_embeds": torch.randn(3, 11, 32)})
    assert outline(bert_engine.restore_layers(bert_engine.replace_layers(swapped))) == outline(original)


def test_the_table_has_a_dropout_of_its_own():
    model, inputs = bert_engine.replace_layers(tiny("DebertaV2", "Model")), batch("Model")
    assert torch.equal(model(**inputs)[0], model(**inputs)[0])
    model.encoder.layer[0].attention.self.pos_dropout.p = 0.5
    assert not torch.equal(model(**inputs)[0], model(**inputs)[0])
    assert torch.equal(model.eval()(**inputs)[0], model(**inputs)[0])


def test_lora_and_gradient_checkpointing(device):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=2, target_modules=["query_proj", "key_proj"], init_lora_weights=False)
    original, swapped = with_swapped(peft.get_peft_model(tiny("DebertaV2").to(device), settings))
    swapped.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same(original, swapped, batch(device=device))


def test_what_only_transformers_own_layers_take_is_refused():
    original, swapped = with_swapped(tiny("DebertaV2", "Model"))
    x, keep = torch.randn(1, 3, 32), torch.ones(1, 3)
    with pytest.raises(ValueError, match="query_states"):
        swapped.encoder(x, keep, query_states=x)
    with pytest.raises(ValueError, match="from outside its encoder"):
        swapped.encoder.layer[0](x, torch.ones(1, 1, 3, 3))
    with pytest.raises(ValueError, match="output_attentions"):
        swapped(inputs_embeds=x, output_attentions=True)
    swapped.encoder.layer[1] = copy.deepcopy(original.encoder.layer[1])
    with pytest.raises(ValueError, match="among the swapped ones"):
        swapped(inputs_embeds=x)

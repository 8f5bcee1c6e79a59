"""A swapped model gives transformers' results, under every head and mask."""

import pytest
import torch
import transformers

import bert_engine
from tests.models.swap.models import (
    TEXT_FAMILIES,
    assert_same,
    batch,
    relative_error,
    skips_padding,
    tiny,
    with_swapped,
)

HEADS = ["Model", "ForSequenceClassification", "ForMultipleChoice", "ForTokenClassification", "ForMaskedLM"]
HEADS += ["ForQuestionAnswering", "ForPreTraining", "ForNextSentencePrediction"]


@pytest.mark.parametrize(
    ("family", "head"), [(f, head) for f in TEXT_FAMILIES for head in HEADS if hasattr(transformers, f + head)]
)
def test_every_text_model_and_head(device, family, head):
    original, swapped = with_swapped(tiny(family, head).to(device))
    inputs = batch(head, device=device)
    assert_same(original, swapped, inputs)
    needs_labels = family in ("MegatronBert", "DebertaV2") and head in (
        "ForTokenClassification",
        "ForMaskedLM",
        "ForPreTraining",
    )
    assert skips_padding(swapped, inputs) == (head != "ForQuestionAnswering" and family != "MPNet" and not needs_labels)


@pytest.mark.parametrize("qkv_bias", [True, False])
def test_vit(device, monkeypatch, qkv_bias):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # the patches' convolution would round to 1e-3
    original, swapped = with_swapped(tiny("ViT", "ForImageClassification", qkv_bias=qkv_bias, num_labels=5).to(device))
    images = torch.randn(2, 3, 12, 12, device=device)
    assert_same(original, swapped, {"pixel_values": images, "labels": torch.tensor([0, 1], device=device)})


def test_vit_under_autocast(device):
    models, images = with_swapped(tiny("ViT", "Model").to(device)), torch.randn(8, 3, 12, 12, device=device)
    exact = models[0](images)[0]
    with torch.autocast(device.type, torch.bfloat16):
        theirs, ours = (model(images)[0] for model in models)
    assert relative_error(ours, exact) < 2 * relative_error(theirs, exact)


def test_vit_with_masked_patches():
    inputs = {"pixel_values": torch.randn(2, 3, 12, 12), "attention_mask": (torch.rand(2, 10) > 0.3).long()}
    assert_same(*with_swapped(tiny("ViT", "Model")), inputs)


@pytest.mark.parametrize(
    "activation", ["gelu_new", "gelu_pytorch_tanh", "gelu_fast", "relu", "relu2", "leaky_relu", "silu"]
)
def test_activations(activation):
    assert_same(*with_swapped(tiny(hidden_act=activation, layer_norm_eps=1e-2)), batch())


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("mask", ["none", "full", "holes", "left", "float", "bias", "per query"])
def test_masks(device, implementation, mask):
    inputs = batch(left=mask == "left")
    keep = inputs["attention_mask"]
    inputs["attention_mask"] = {
        "none": None,
        "full": torch.ones_like(keep),
        "holes": keep * (torch.arange(11) % 3 != 1),
        "float": keep.float(),
        "bias": torch.randn(3, 1, 1, 11),
        "per query": torch.full((11, 11), -1e4).triu(1).expand(3, 1, 11, 11),
    }.get(mask, keep)
    inputs = {name: None if tensor is None else tensor.to(device) for name, tensor in inputs.items()}
    assert_same(*with_swapped(tiny(attn_implementation=implementation).to(device)), inputs)


def test_positions_that_start_again_within_a_row():
    inputs = {**batch(lengths=[6]), "attention_mask": None, "position_ids": torch.tensor([[0, 1, 2, 3, 0, 1]])}
    assert_same(*with_swapped(tiny()), inputs)


def test_labels_on_padded_rows_are_scored_as_before():
    inputs = batch("ForTokenClassification")
    inputs["labels"].clamp_(min=0)
    original, swapped = with_swapped(tiny(head="ForTokenClassification"))
    assert_same(original, swapped, inputs)
    assert relative_error(swapped.forward(**inputs).loss, original(**inputs).loss) < 1e-5


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_padding_is_skipped_however_the_model_is_called(implementation):
    original, swapped = with_swapped(tiny(head="Model", attn_implementation=implementation))
    inputs = batch("Model")
    expected = original(**inputs).last_hidden_state * inputs["attention_mask"][..., None]
    for output in (swapped(*inputs.values()), swapped.forward(**inputs), swapped(**inputs, return_dict=False)):
        assert relative_error(output[0], expected) < 1e-5


class OwnHead(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bert = tiny(head="Model")

    def forward(self, **inputs):
        return {"mean": self.bert(**inputs).last_hidden_state.mean(1)}


def test_an_unknown_head_gets_every_row_unless_told_otherwise():
    original, swapped = with_swapped(OwnHead())
    inputs = batch("Model")
    assert_same(original, swapped, inputs)
    assert skips_padding(bert_engine.replace_layers(swapped, skip_padding=True), inputs)
    assert not skips_padding(bert_engine.replace_layers(tiny(head="Model"), skip_padding=False), inputs)


def test_a_head_that_averages_over_padding_gets_every_row():
    model = tiny("Electra", "ForMultipleChoice", summary_type="mean")
    assert_same(*with_swapped(model), batch("ForMultipleChoice"))


def test_an_encoder_shared_with_a_question_answering_head_computes_every_row():
    classifier, reader = tiny(), tiny(head="ForQuestionAnswering")
    reader.bert = classifier.bert
    bert_engine.replace_layers(torch.nn.ModuleList([reader, classifier]))
    assert not skips_padding(reader, batch("ForQuestionAnswering"))


@pytest.mark.parametrize("family", [*TEXT_FAMILIES, "ViT"])
def test_hidden_states(family):
    original, swapped = with_swapped(tiny(family, "Model"))
    inputs = {"pixel_values": torch.randn(2, 3, 12, 12)} if family == "ViT" else batch("Model")
    real = ... if family == "ViT" else inputs["attention_mask"].bool()
    theirs, ours = (model(**inputs, output_hidden_states=True).hidden_states for model in (original, swapped))
    assert len(ours) == 3
    for our_states, their_states in zip(ours, theirs, strict=True):
        assert our_states.shape == their_states.shape
        assert relative_error(our_states[real], their_states[real]) < 1e-5
    assert_same(original, swapped, inputs)  # transformers' hooks are still there


def test_autocast_gives_the_types_that_transformers_gives(device):
    original, swapped = with_swapped(tiny(head="Model").to(device))
    inputs = batch("Model", device=device)
    with torch.autocast(device.type, torch.bfloat16):
        assert swapped(**inputs).last_hidden_state.dtype == torch.float32
        assert {states.dtype for states in swapped(**inputs, output_hidden_states=True).hidden_states} == {
            torch.float32
        }
    exact = original(**inputs).pooler_output
    with torch.autocast(device.type, torch.bfloat16):
        theirs, ours = (relative_error(model(**inputs).pooler_output, exact) for model in (original, swapped))
    assert ours < 2 * theirs


@pytest.mark.parametrize("family", ["Bert", "DistilBert", "ViT"])
def test_dropout_is_where_transformers_has_it(family):
    """With all else that a block adds set to zero, dropout shows as a result that changes from call to call."""
    for silenced in ("attention", "feed-forward"):
        rates = {"attention_dropout" if family == "DistilBert" else "attention_probs_dropout_prob": 0.0}
        varies = []
        for model in with_swapped(tiny(family, "Model", dropout=0.5, **rates)):
            layer = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))[0]
            linears = [module for module in layer.modules() if isinstance(module, torch.nn.Linear)]
            for parameter in linears[3 if silenced == "attention" else 5].parameters():
                parameter.detach().zero_()
            x = torch.randn(2, 5, 32)
            varies.append(not torch.equal(layer(x), layer(x)))
        assert varies[0] == varies[1]


def test_dropout_rates_and_modes_are_followed_after_the_swap():
    model, inputs = bert_engine.replace_layers(tiny(head="Model")), batch("Model")

    def varies():
        return not torch.equal(model(**inputs)[0], model(**inputs)[0])

    assert not varies()
    dropout = model.encoder.layer[1].attention.output.dropout
    dropout.p = 0.5
    assert varies()
    model.eval()
    assert not varies()
    dropout.train()
    assert varies()


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["Bert", "ModernBert"])
@pytest.mark.parametrize("head", ["ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"])
def test_a_step_waits_for_the_gpu_at_most_once(family, head):
    model, inputs = bert_engine.replace_layers(tiny(family, head, dropout=0.1).cuda()), batch(head, device="cuda")
    model(**inputs).loss.backward()
    with torch.profiler.profile() as profile:
        model(**inputs).loss.backward()
    assert sum(event.name == "cudaStreamSynchronize" for event in profile.events()) == (head != "ForQuestionAnswering")


@pytest.mark.parametrize("shared", [False, True])
def test_a_stack_that_stays_packed_draws_the_masks_of_one_that_is_watched(device, shared):
    model, inputs = tiny(head="Model", dropout=0.3).to(device), batch("Model", device=device)
    if shared:
        model.encoder.layer[1] = model.encoder.layer[0]
    bert_engine.replace_layers(model)

    def seeded():
        torch.manual_seed(1)
        return model(**inputs).last_hidden_state

    packed = seeded()
    model.encoder.layer[0].register_forward_pre_hook(lambda module, args: None)
    assert torch.equal(seeded(), packed)

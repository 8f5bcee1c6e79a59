"""A swapped model with PEFT's LoRA gives PEFT's results in each of its states."""

import copy

import peft
import pytest
import torch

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
from tests.models.swap.test_refusals import assert_refused


def lora(**settings):
    return peft.LoraConfig(**{"target_modules": ["query", "value"], "r": 3, "init_lora_weights": False, **settings})


def with_lora(model, **settings):
    return peft.get_peft_model(model, lora(**settings))


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_every_linear_module_of_every_family(device, family):
    model = with_lora(tiny(family), target_modules=r".*\.\d+\..*(dense|lin\d?|proj|W\w+|query|key|value|attn\.\w)")
    assert_same(*with_swapped(model.to(device)), batch(device=device))


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear", "task_type": "SEQ_CLS"},
        {"r": 40, "lora_alpha": 7, "use_rslora": True},
        {"target_modules": ["key"], "layers_to_transform": [1], "bias": "all"},
        {"rank_pattern": {"query": 1}, "alpha_pattern": {"value": 50}},
    ],
)
def test_ranks_scalings_and_targets(settings):
    assert_same(*with_swapped(with_lora(tiny(), **settings)), batch())


def test_adapters_added_after_the_swap_and_several_at_once():
    models = []
    for model in with_swapped(tiny()):
        torch.manual_seed(1)
        models.append(with_lora(model))
        models[-1].add_adapter("second", lora(r=5, target_modules=["value", "intermediate.dense"]))
    for active in ("default", "second", ["default", "second"]):
        for model in models:
            model.base_model.set_adapter(active)
        assert_same(*models, batch())


@torch.no_grad()
def test_disabling_merging_and_saving(tmp_path):
    base, inputs = tiny("ModernBert").eval(), batch()
    original, swapped = with_swapped(with_lora(copy.deepcopy(base), target_modules=["Wqkv", "Wi"]).eval())
    without, expected = base(**inputs).logits, original(**inputs).logits
    assert relative_error(without, expected) > 0.01

    def assert_gives(model, logits):
        assert relative_error(model(**inputs).logits, logits) < 1e-5

    swapped.save_pretrained(tmp_path)
    assert_gives(peft.PeftModel.from_pretrained(base, tmp_path), expected)
    for _ in range(2):
        with swapped.disable_adapter():
            assert_gives(swapped, without)
        assert_gives(swapped, expected)
        swapped.merge_adapter()
        assert_gives(swapped, expected)
    assert_gives(swapped.merge_and_unload(), expected)


def test_the_adapters_dropout_acts_on_the_adapter_alone_and_in_training_alone(device):
    model, inputs = bert_engine.replace_layers(with_lora(tiny(), lora_dropout=0.5).to(device)), batch(device=device)

    def varies():
        return not torch.equal(model(**inputs).logits, model(**inputs).logits)

    assert varies()
    model.eval()
    assert not varies()
    for name, parameter in model.train().named_parameters():
        parameter.detach().mul_("lora_B" not in name)
    assert not varies()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_engine_trains_the_adapters_as_it_does_pefts_own(device, precision):
    inputs, losses = batch(), []
    for model in with_swapped(with_lora(tiny("ModernBert"), target_modules="all-linear", task_type="SEQ_CLS")):
        trainer = bert_engine.initialize(
            model, {"device": device.type, "precision": precision, "optimizer": {"lr": 1e-3}}
        )
        for _ in range(3):
            loss = trainer(**inputs).loss
            trainer.backward(loss)
            trainer.step()
            losses.append(loss.item())
    assert losses[2] < 0.9 * losses[0]
    assert losses[3:] == pytest.approx(losses[:3], rel=1e-4 if precision == "fp32" else 5e-2)


def test_fp32_adapters_on_a_bf16_model(device):
    model, inputs = tiny(head="Model").to(device, torch.bfloat16), batch("Model", device=device)
    original, swapped = with_swapped(with_lora(model))
    exact = copy.deepcopy(original).float()(**inputs)[0][0]
    assert relative_error(swapped(**inputs)[0][0], exact) < 2 * relative_error(original(**inputs)[0][0], exact)


@pytest.mark.parametrize(
    ("head", "task"), [("ForTokenClassification", "TOKEN_CLS"), ("ForMaskedLM", None), ("Model", "FEATURE_EXTRACTION")]
)
def test_padding_is_skipped_under_pefts_wrappers(head, task):
    original, swapped = with_swapped(with_lora(tiny(head=head), task_type=task))
    assert_same(original, swapped, batch(head))
    assert skips_padding(swapped, batch(head))


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (lora(use_dora=True), "DoRA"),
        (lora(lora_bias=True, init_lora_weights=True), "lora_bias"),
        (lora(modules_to_save=["intermediate"]), "ModulesToSaveWrapper at intermediate"),
        (peft.IA3Config(target_modules=["key"], feedforward_modules=[]), "other than LoRA, peft.tuners.ia3"),
        (peft.LoHaConfig(target_modules=["key"]), "loha"),
    ],
)
def test_other_variants_are_refused_by_name_before_and_after_the_swap(config, reason):
    assert_refused(peft.get_peft_model(tiny(), copy.deepcopy(config)), reason)
    with pytest.raises(ValueError, match=reason):
        peft.get_peft_model(bert_engine.replace_layers(tiny()), copy.deepcopy(config))(**batch())


def test_an_adapter_for_each_row_is_refused_by_name():
    with pytest.raises(ValueError, match="adapter_names"):
        bert_engine.replace_layers(with_lora(tiny())).eval()(
            **batch(), adapter_names=["default", "__base__", "default"]
        )

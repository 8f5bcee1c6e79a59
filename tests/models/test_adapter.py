"""LoRA on our models: what trains, the merged weights, and the files that PEFT loads."""

import json
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

from bert_engine.models.adapter import peft_files
from bert_engine.models.config import Lora
from bert_engine.models.huggingface.hf_weights import as_hugging_face
from bert_engine.models.huggingface.pretrained import Pretrained
from tests.models.families import TEXT_FAMILIES, both_batches, saved
from tests.models.swap.models import relative_error
from tests.models.test_families import HEADS, export, our_results, their_results


def with_adapters(folder, family, head, dropout=0.0):
    saved(folder, family, "ForMaskedLM")
    source = Pretrained.find(folder)
    config = source.config.with_head(head, "ab" if head in ("classify", "tag") else ())
    return source, *source.build(replace(config, lora=Lora(3, 5, dropout)))


def as_if_trained(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.detach().add_(0.1 * torch.randn_like(parameter))
    return model


@pytest.mark.parametrize(
    ("family", "head"),
    [(family, "classify") for family in TEXT_FAMILIES]
    + [(family, head) for family in ("Bert", "ModernBert", "Gte") for head in ("masked_lm", "tag", "none")],
)
def test_the_merged_model_and_the_adapter_in_peft_both_give_our_results(tmp_path, device, family, head):
    source, model, imported = with_adapters(tmp_path / "base", family, head)
    padded, packed = both_batches(device=device)
    expected = our_results(as_if_trained(model).to(device).eval(), packed)
    merged = export(model, source, imported.carried, tmp_path / "merged", complete=head != "none").to(device)
    assert relative_error(their_results(merged, padded), expected) < 1e-5

    trained = {
        name: parameter.detach().cpu() for name, parameter in model.named_parameters() if parameter.requires_grad
    }
    settings, tensors = peft_files(trained, model.config, "base")
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    base = getattr(transformers, family + HEADS[head]).from_pretrained(tmp_path / "base")
    adapted = peft.PeftModel.from_pretrained(base, tmp_path).to(device)
    assert relative_error(their_results(adapted, padded), expected) < 1e-5


def test_new_adapters_change_nothing_and_only_they_and_the_head_train(tmp_path):
    source, model, _ = with_adapters(tmp_path, "Bert", "masked_lm")
    packed = both_batches()[1]
    results = our_results(model, packed)
    torch.testing.assert_close(results, our_results(source.load(), packed))
    results.sum().backward()
    trained = {name for name, parameter in model.named_parameters() if parameter.grad is not None}
    assert {name.partition(".")[0] for name in trained if ".lora." not in name} == {"head", "head_norm"}
    assert sum(".lora." in name for name in trained) == 2 * 6 * 2
    with pytest.raises(ValueError, match="needs its lora"):
        as_hugging_face(model.state_dict(), source.config)


def test_the_adapters_drop_out_in_training_alone(tmp_path):
    model, packed = as_if_trained(with_adapters(tmp_path, "Bert", "none", dropout=0.5)[1]), both_batches()[1]
    assert not torch.equal(model(**packed), model(**packed))
    assert torch.equal(model.eval()(**packed), model(**packed))

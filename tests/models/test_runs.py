"""A pretraining run from each family, whose export transformers loads and the swap trains further."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import bert_engine
from bert_engine.training.logging.plot import Plot
from tests.models.families import TEXT_FAMILIES, saved
from tests.models.swap.models import batch
from tests.training.runs import Run, stop, write_corpus


@pytest.fixture
def run_from(tmp_path, monkeypatch):
    monkeypatch.setattr(Plot, "draw", lambda self: None)
    corpus = write_corpus(tmp_path)
    config = (corpus / "tiny.yaml").read_text().splitlines()
    (corpus / "tiny.yaml").write_text("\n".join(line for line in config if not line.startswith("model:")))
    return lambda name, **settings: Run(corpus, tmp_path / name, {"model.init_from": tmp_path / "source", **settings})


@pytest.mark.parametrize("family", [family for family in TEXT_FAMILIES if family not in ("XLMRoberta", "Camembert")])
def test_a_run_goes_on_from_it_on_longer_rows(tmp_path, run_from, capsys, device, family):
    before = saved(tmp_path / "source", family, "ForMaskedLM", dropout=0.1, max_position_embeddings=14)
    settings = {"engine.device": device.type, "engine.precision": "bf16", "train.steps": 3}
    folder = run_from("run", **settings).finish().output / "model"
    printed = "".join(capsys.readouterr())
    has_table = any("position_embeddings" in name for name, _ in before.named_parameters())
    assert ("position table grows" in printed) == has_table

    after, report = transformers.AutoModelForMaskedLM.from_pretrained(folder, output_loading_info=True)
    assert type(after) is type(before)
    assert not any(report.values())
    for (name, old), new in zip(before.named_parameters(), after.parameters(), strict=True):
        if old.shape == new.shape and old.dim() == 2 and "contact_head" not in name:
            assert 0 < (new - old).abs().max() < 0.02, name
    bert_engine.replace_layers(after).train()(**batch("ForMaskedLM", lengths=(24, 5))).loss.backward()
    assert after.get_input_embeddings().weight.grad.any()


@pytest.mark.parametrize("lora", [{}, {"model.lora.rank": 2}])
def test_a_resumed_esm_keeps_the_frequencies_of_its_source(tmp_path, run_from, monkeypatch, lora):
    source = saved(tmp_path / "source", "Esm", "ForMaskedLM")
    stored = next(buffer for name, buffer in source.named_buffers() if name.endswith("inv_freq")).mul_(1.1)
    source.save_pretrained(tmp_path / "source")
    runs = run_from("whole", **lora), stop(run_from("resumed", **lora), monkeypatch, micro_batch=4)
    whole, resumed = (load_file(run.finish().output / "model" / "model.safetensors") for run in runs)
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    assert torch.equal(resumed["esm.rotary_embeddings.inv_freq"], stored)

import pytest
import torch

from bert_engine.runtime.precision import resolved

GPU = torch.device("cuda")


def use_gpu(monkeypatch, name, capability):
    monkeypatch.delenv("BERT_ENGINE_EMULATE", raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), "fp16"), ((8, 0), "bf16"), ((12, 0), "bf16")])
def test_auto_takes_a_type_that_the_tensor_cores_have(monkeypatch, capability, expected):
    use_gpu(monkeypatch, "a GPU", capability)
    assert resolved("auto", GPU) == expected


def test_bf16_on_a_t4_is_kept_with_a_warning(monkeypatch):
    use_gpu(monkeypatch, "Tesla T4", (7, 5))
    with pytest.warns(UserWarning, match="Tesla T4 has no tensor cores for bf16"):
        assert resolved("bf16", GPU) == "bf16"

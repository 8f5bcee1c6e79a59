import pytest
import torch

from tests.layer.reference import MODERN


@pytest.fixture(params=["fp32", "bf16"])
def dtype(request):
    """On a GPU the two take different kernels."""
    return request.param


@pytest.fixture(params=["fp32", "bf16", "modern"])
def fields(request):
    """BERT's layer in both types, and one with every field that BERT lacks."""
    return {**MODERN, "dtype": "bf16", "window": 65} if request.param == "modern" else {"dtype": request.param}


@pytest.fixture
def repeatable():
    """The library attention sums in a fixed order only under this setting."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(before[0], warn_only=before[1])

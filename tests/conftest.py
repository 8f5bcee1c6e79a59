import gc

import pytest
import torch

from bert_engine.layer import fp8
from bert_engine.native.target import HOPPER, architecture_of


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _leaves_the_gpu_to_the_other_workers():
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(
    params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cuda-portable", marks=pytest.mark.gpu)]
)
def backend(request, monkeypatch):
    """A device, for each set of kernels: `cuda-portable` is the GPU with the Hopper kernels turned off."""
    if request.param == "cuda-portable":
        monkeypatch.setenv("BERT_ENGINE_HOPPER", "0")
    return torch.device(request.param.split("-")[0])


@pytest.fixture
def hopper_if_on_a_gpu(request):
    if request.node.get_closest_marker("gpu") and architecture_of(0) != HOPPER:
        pytest.skip("needs a Hopper GPU")


@pytest.fixture
def small_fp8(monkeypatch, hopper_if_on_a_gpu):
    """FP8 for a call of any size, with its notices not yet given."""
    monkeypatch.setattr(fp8, "LEAST_WORK", 0)
    fp8._notice.cache_clear()

"""The block that holds a checkpoint's tensors while they are written."""

import pytest
import torch

from bert_engine.runtime.host_memory import HostMemory


def test_it_takes_any_tensor_and_what_does_not_fit(device):
    tensors = [torch.randn(3, 5).t(), torch.tensor(7), torch.ones(0), torch.randn(9).bfloat16(), torch.randn(999)]
    memory = HostMemory(tensor.nbytes for tensor in tensors[:-1])
    copies = [memory.copy(tensor.to(device)) for tensor in tensors]
    torch.testing.assert_close(copies, tensors, rtol=0, atol=0)
    assert not {copy.data_ptr() for copy in copies if copy.numel()} & {tensor.data_ptr() for tensor in tensors}


def test_a_copy_waits_until_the_pages_are_touched():
    ones = torch.ones(1 << 24)
    assert HostMemory([ones.nbytes]).copy(ones + 2**-20).equal(ones + 2**-20)


@pytest.mark.parametrize("sizes", [[], [1 << 60]])
def test_it_copies_without_a_block(sizes):
    assert HostMemory(sizes).copy(torch.arange(3)).tolist() == [0, 1, 2]


@pytest.mark.gpu
@pytest.mark.parametrize("is_allowed", [True, False])
def test_it_is_pinned_where_that_is_allowed(monkeypatch, is_allowed):
    runtime, memory = torch.cuda.cudart(), HostMemory([4096])
    register = runtime.cudaHostRegister
    monkeypatch.setattr(runtime, "cudaHostRegister", lambda at, size, flags: register(at, size * is_allowed, flags))
    memory.pin(torch.device("cuda", 0))
    copy = memory.copy(torch.ones(2, device="cuda"))
    torch.cuda.synchronize()
    assert copy.tolist() == [1, 1] and copy.is_pinned() == is_allowed

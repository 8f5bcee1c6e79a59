"""pack and unpack."""

import pytest
import torch

import bert_engine
from bert_engine.layer.packing import packed_states, padded_states

KEEP = [[1, 1, 0, 0], [0, 0, 0, 0], [0, 2, 0, 1], [1, 1, 1, 0]]


@pytest.mark.parametrize("mask_type", [torch.bool, torch.uint8, torch.int64, torch.bfloat16])
@pytest.mark.parametrize("rest", [(), (3,), (2, 3)])
def test_unpack_puts_the_kept_rows_back_among_zeros(device, mask_type, rest):
    x = torch.randn(4, 4, *rest, device=device, requires_grad=True)
    kept = torch.tensor(KEEP, device=device).bool()
    packed, packing = bert_engine.pack(x, torch.tensor(KEEP, device=device).to(mask_type))
    assert torch.equal(packed, x[kept])
    assert (packing.cu_seqlens.tolist(), packing.max_seqlen) == ([0, 2, 2, 4, 7], 3)
    assert (packing.cu_seqlens.dtype, packing.cu_seqlens.device) == (torch.int32, x.device)
    restored = bert_engine.unpack(packed, packing)
    assert torch.equal(restored[kept], packed)
    assert not restored[~kept].any()
    restored.backward(x.detach())
    assert torch.equal(x.grad, restored)


def test_what_a_dropped_row_held_does_not_matter(device):
    keep = torch.tensor(KEEP)  # on the host, where it costs no wait
    x = torch.ones(4, 4).masked_fill(keep == 0, torch.nan).to(device)
    assert torch.equal(bert_engine.unpack(*bert_engine.pack(x, keep)).cpu(), keep.clamp(max=1).float())


@pytest.mark.parametrize("shape", [(0, 4), (3, 0), (2, 4)])
def test_nothing_kept(device, shape):
    layer = bert_engine.create_layer({"hidden_size": 8, "heads": 1}).to(device)
    x = torch.ones(*shape, 8, device=device)
    packed, packing = bert_engine.pack(x, torch.zeros(shape, device=device))
    output = layer(packed, cu_seqlens=packing.cu_seqlens, max_seqlen=packing.max_seqlen)
    assert torch.equal(bert_engine.unpack(output, packing), torch.zeros_like(x))


def test_bad_arguments(device):
    x, keep = torch.ones(4, 4, 2, device=device), torch.tensor(KEEP, device=device)
    with pytest.raises(ValueError, match=r"x of \[4, 4, 2\]; got \[4, 3\]"):
        bert_engine.pack(x, keep[:, :3])
    with pytest.raises(ValueError, match="additive"):
        bert_engine.pack(x, keep - 1)
    with pytest.raises(TypeError, match="got Tensor and list"):
        bert_engine.pack(x, KEEP)
    with pytest.raises(ValueError, match=r"has 7 tokens; got a tensor of \[4, 4, 2\]"):
        bert_engine.unpack(x, bert_engine.pack(x, keep)[1])


@pytest.mark.parametrize("keep", [KEEP, [[0] * 4] * 4, [[1] * 4] * 4], ids=["some", "none", "all"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("hidden", [5, 520])
def test_the_fused_forms_give_the_values_and_gradients_of_pack_and_unpack(device, keep, dtype, hidden):
    x = torch.randn(4, hidden, 4, device=device).transpose(1, 2).requires_grad_()
    rows, packing = bert_engine.pack(x, torch.tensor(keep))
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        packed = packed_states(x, packing)
    d_output = torch.randn_like(x)
    ours = packed, padded_states(packed, packing, torch.float32)
    theirs = rows.to(dtype), bert_engine.unpack(rows.to(dtype).float(), packing)
    ours, theirs = ([*results, *torch.autograd.grad(results[1], x, d_output)] for results in (ours, theirs))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_the_fused_forms_refuse_what_they_cannot_move(device):
    x = torch.ones(4, 4, 2, device=device)
    packed, packing = bert_engine.pack(x, torch.tensor(KEEP))
    with pytest.raises(TypeError, match=r"fp32, fp16 or bf16; got torch\.float64"):
        packed_states(x.double(), packing)
    with pytest.raises(ValueError, match=r"must be \[7, hidden\]; got \[6, 2\]"):
        padded_states(packed[1:], packing, torch.float32)

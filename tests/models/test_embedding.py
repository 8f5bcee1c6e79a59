import pytest
import torch

from bert_engine.ops.amp import ParameterBuffers, use_buffers
from bert_engine.ops.embedding import embedding_sum
from tests.accuracy import GRADIENT_FACTOR, assert_as_accurate_as_torch

ROWS = (300, 40, 2)


def draw(device, tokens, columns):
    """A third of the words are one token, as [MASK] is, and nearly all token types are 0."""
    tables = [torch.randn(rows, columns, device=device, requires_grad=True) for rows in ROWS]
    words = torch.randint(ROWS[0], (tokens,)).masked_fill(torch.rand(tokens) < 0.3, 4)
    ids = [words, torch.arange(tokens, dtype=torch.int32) % ROWS[1], (torch.rand(tokens) < 0.01).long()]
    return tables, [one.to(device) for one in ids]


def reference(tables, ids, d_output, dtype):
    tables = [table.detach().to(dtype).requires_grad_() for table in tables]
    output = sum(table[one.long()] for table, one in zip(tables, ids, strict=True))
    return output, torch.autograd.grad(output, tables, d_output.to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("tokens", "columns"), [(0, 8), (1, 8), (33, 100), (64, 264), (2048, 16), (9001, 13)])
def test_sum_and_gradients_are_as_accurate_as_torch(device, dtype, tokens, columns):
    tables, ids = draw(device, tokens, columns)
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        output = embedding_sum(tables, ids)
    d_output = torch.randn_like(output)
    gradients = torch.autograd.grad(output, tables, d_output)

    theirs, exact = (reference(tables, ids, d_output, kind) for kind in (torch.float32, torch.float64))
    assert output.dtype == dtype
    assert_as_accurate_as_torch(output, theirs[0].to(dtype), exact[0])
    for triple in zip(gradients, theirs[1], exact[1], strict=True):
        assert_as_accurate_as_torch(*triple, GRADIENT_FACTOR)


def test_every_token_is_counted_once_however_the_runs_fall(device):
    lengths = torch.tensor([1, 31, 32, 33, 64, 1, 9000, 2, 95, 4096, 7])
    ids = torch.arange(len(lengths)).repeat_interleave(lengths)[torch.randperm(int(lengths.sum()))]
    table = torch.zeros(len(lengths), 8, device=device, requires_grad=True)
    embedding_sum([table], [ids.to(device)]).sum().backward()
    assert torch.equal(table.grad.cpu(), lengths[:, None].expand(-1, 8).float())


def test_the_gradient_repeats_bit_for_bit(device):
    tables, ids = draw(device, 5000, 64)
    d_output = torch.randn(5000, 64, device=device)
    first, second = (torch.autograd.grad(embedding_sum(tables, ids), tables, d_output) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_a_lent_gradient_is_added_to_and_a_frozen_table_gets_none(device):
    tables, ids = draw(device, 70, 8)
    expected = torch.autograd.grad(embedding_sum(tables, ids).sum(), tables)
    place = torch.ones_like(tables[0])
    tables[1].requires_grad_(False)
    with use_buffers({id(tables[0]): ParameterBuffers(None, place)}):
        embedding_sum(tables, ids).sum().backward()
    assert tables[0].grad is None and tables[1].grad is None
    assert torch.equal(place, expected[0] + 1) and torch.equal(tables[2].grad, expected[2])


@pytest.mark.parametrize("bad", [-1, 5, 2**40])
def test_an_id_outside_the_table_is_an_error_or_on_a_gpu_nan(device, bad):
    table, ids = torch.ones(5, 8, device=device, requires_grad=True), torch.tensor([1, bad], device=device)
    if device.type == "cpu":
        with pytest.raises(ValueError, match=f"below 5 and at least 0; got {bad}"):
            embedding_sum([table], [ids])
        return
    output = embedding_sum([table], [ids])
    output.backward(torch.ones_like(output))
    assert output[0].eq(1).all() and output[1].isnan().all()
    assert table.grad.sum(1).tolist() == [0, 8, 0, 0, 0]


def test_arguments_that_do_not_fit_are_refused(device):
    table, ids = torch.ones(5, 8, device=device), torch.zeros(3, dtype=torch.long, device=device)
    with pytest.raises(ValueError, match="ids must be 3 numbers"):
        embedding_sum([table, table], [ids, ids[:2]])
    with pytest.raises(ValueError, match=r"must be \[rows, 8\]"):
        embedding_sum([table, table[:, :4]], [ids, ids])
    with pytest.raises(TypeError, match="int32 or int64"):
        embedding_sum([table], [ids.float()])

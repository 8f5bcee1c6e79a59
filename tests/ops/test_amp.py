"""What autograd's users see while the ops add into an Engine's gradient buffers."""

import copy

import pytest
import torch
from torch import nn

import bert_engine
from bert_engine.ops import amp
from bert_engine.ops.cross_entropy import linear_cross_entropy
from bert_engine.ops.embedding import embedding_sum
from bert_engine.ops.norm import layer_norm
from tests.layer.reference import MODERN, make_layer
from tests.layer.test_heads import QWEN


class EveryOp(nn.Module):
    """It takes the gradients of a first loss inside its forward, as loss balancing does."""

    def __init__(self):
        super().__init__()
        self.table, self.scale = nn.Parameter(torch.randn(24, 16)), nn.Parameter(torch.rand(16))
        self.layer, self.dense = make_layer(hidden_size=16), bert_engine.FusedDense(16, 16)

    def loss(self, ids):
        x = layer_norm(embedding_sum([self.table], [ids]), self.scale, None, 1e-5)
        return linear_cross_entropy(self.dense(self.layer(x[None])[0]), self.table, None, ids.flip(0), 24).loss

    def forward(self, ids):
        self.inner = torch.autograd.grad(self.loss(ids), list(self.parameters()))
        return self.loss(ids[:5])


def test_autograd_grad_inside_a_forward_gives_the_gradients_and_leaves_grad_alone(device):
    plain, ids = EveryOp().to(device), torch.randint(24, (9,), device=device)
    model = copy.deepcopy(plain)
    trainer = bert_engine.initialize(model, {"device": device.type, "precision": "fp32"})
    loss = trainer(ids)
    assert not any(parameter.grad.any() for parameter in model.parameters())
    trainer.backward(loss)
    plain(ids).backward()
    torch.testing.assert_close(model.inner, plain.inner)
    torch.testing.assert_close(*([parameter.grad for parameter in one.parameters()] for one in (model, plain)))


def gradients_of(layer, loss, stale):
    parameters = list(layer.parameters())
    buffers = {id(p): torch.full_like(p, torch.nan if stale else amp.NO_GRADIENT) for p in parameters}
    with amp.use_buffers({key: amp.ParameterBuffers(None, buffer) for key, buffer in buffers.items()}):
        with torch.autocast(parameters[0].device.type, torch.bfloat16):
            value = loss().float().sin().sum()
        with amp.overwriting(buffers if stale else {}):
            value.backward()
    return list(buffers.values())


@pytest.mark.parametrize("calls", [1, 2])
@pytest.mark.parametrize(
    "fields", [{}, MODERN, QWEN, {"max_relative_positions": 8}], ids=["BERT", "ModernBERT", "Qwen3", "DeBERTa"]
)
def test_stale_gradients_give_the_bits_of_cleared_ones(backend, fields, calls):
    layer = make_layer(backend, **fields)
    x, table = torch.randn(2, 16, layer.config.hidden_size, device=backend)
    more = {"relative_embeddings": table} if "max_relative_positions" in fields else {}

    def loss():
        first = layer(x[None], **more)
        return layer(first, **more) if calls == 2 else first

    torch.testing.assert_close(*(gradients_of(layer, loss, stale) for stale in (True, False)), rtol=0, atol=0)


def test_another_op_that_comes_first_clears_a_stale_gradient():
    layer, x = make_layer(), torch.randn(1, 5, 128)

    def loss():
        return layer_norm(layer(x), layer.norm_w, layer.norm_b, 1e-5)

    torch.testing.assert_close(*(gradients_of(layer, loss, stale) for stale in (True, False)), rtol=0, atol=0)


def test_a_stale_gradient_that_nothing_reaches_is_an_error():
    layers = nn.ModuleList([make_layer(), make_layer()])
    with pytest.raises(RuntimeError, match="has not reached a parameter"):
        gradients_of(layers, lambda: layers[0](torch.randn(1, 5, 128)), stale=True)

"""What autograd's users see while the ops add into an Engine's gradient buffers."""

import copy

import torch
from torch import nn

import bert_engine
from bert_engine.ops.cross_entropy import linear_cross_entropy
from bert_engine.ops.embedding import embedding_sum
from bert_engine.ops.norm import layer_norm
from tests.layer.reference import make_layer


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

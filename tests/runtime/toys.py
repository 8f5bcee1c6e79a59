"""Small models and batches for the Engine's tests."""

import torch
import torch.nn.functional as F
from torch import nn

from bert_engine import create_layer, initialize
from bert_engine.ops import amp

WIDTH, CLASSES = 16, 5


class _FusedLinear(torch.autograd.Function):
    """A linear map that takes the Engine's parameter buffers, as the fused ops do."""

    @staticmethod
    def forward(ctx, x, weight):
        kind = x.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
        ctx.weight, ctx.x, ctx.used = weight, x.detach().to(dtype), amp.compute_weights([weight], dtype)[0].to(dtype)
        return ctx.x @ ctx.used.T

    @staticmethod
    def backward(ctx, d_output):
        d_input = d_output @ ctx.used
        if not ctx.needs_input_grad[1]:
            return d_input, None
        d_weight = d_output.T.float() @ ctx.x.float()
        (destination,) = amp.gradient_destinations([ctx.weight])
        if destination is None:
            return d_input, d_weight
        destination.add_(d_weight)
        return d_input, None


class Borrower(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / 4)

    def half_precision_parameters(self):
        return [self.weight, self.weight]

    def forward(self, x):
        return _FusedLinear.apply(x, self.weight)


class Toy(nn.Module):
    """Returns the mean loss over the rows whose label is not -100."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.first, self.norm, self.dropout = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.Dropout(dropout)
        self.borrower, self.head = Borrower(), nn.Linear(WIDTH, CLASSES)
        self.unused = nn.Linear(3, 3)

    def forward(self, x, labels):
        x = self.dropout(self.norm(self.first(x).tanh()))
        return F.cross_entropy(self.head(self.borrower(x)), labels)


def toy_trainer(device="cpu", dropout=0.0, weights_seed=0, **config):
    torch.manual_seed(weights_seed)
    return initialize(Toy(dropout), {"device": device, "precision": "fp32", "optimizer": {"lr": 0.01}, **config})


def layer_stack(dropout=0.0):
    torch.manual_seed(0)
    config = {"hidden_size": 128, "heads": 2, "attn_dropout_ratio": dropout, "hidden_dropout_ratio": dropout}
    return nn.Sequential(create_layer(config), create_layer(config))


def layer_gradients(device, parts, shard=False):
    """Those of the third step, with 24 rows cut up among processes and micro-batches."""
    config = {"device": device, "precision": "fp32", "accumulation_steps": parts, "optimizer": {"lr": 0}}
    trainer = initialize(layer_stack(), config | {"shard": shard})
    world, rows = trainer.world, torch.randn(24, 3, 128)
    for x in rows.chunk(world.size * parts)[world.rank :: world.size] * 3:
        trainer.backward(trainer(x).sin().mean(), weight=len(x))
        gradients = [parameter.grad.cpu().clone() for parameter in trainer.module.parameters()]
        trainer.step()
    return gradients


def batch(step, rows=24):
    """Later rows are more often ignored, so equal parts of it have unequal counts."""
    generator = torch.Generator().manual_seed(step)
    x = torch.randn(rows, WIDTH, generator=generator)
    ignored = torch.rand(rows, generator=generator) < torch.linspace(0, 0.9, rows)
    return x, x[:, :CLASSES].argmax(1).masked_fill(ignored, -100)


def count(labels):
    return int((labels != -100).sum())


def micro_step(trainer, x, labels):
    trainer.backward(trainer(x, labels), weight=count(labels))
    return trainer.step()


def train(trainer, steps):
    """Each step's batch is cut up among the processes and their micro-batches. Returns the reports."""
    world, parts = trainer.world, trainer.config.accumulation_steps
    reports = []
    for _ in range(steps):
        pieces = list(zip(*(tensor.chunk(world.size * parts) for tensor in batch(trainer.steps)), strict=True))
        reports.append([micro_step(trainer, *piece) for piece in pieces[world.rank :: world.size]][-1])
    return [report.result() for report in reports]


def weights(trainer):
    return {name: tensor.cpu().clone() for name, tensor in trainer.module.state_dict().items()}


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)

"""The Engine's update beside torch's clipping and fused AdamW, on the parameters of BERT-base and BERT-large.

python -m benchmarks.optimizer
"""

import functools

import torch
from torch import Tensor, nn

import engine
from benchmarks.timing import Step, compare, default_device, hardware, print_header, print_row

MODELS = {"BERT-base": (768, 12), "BERT-large": (1024, 24)}
# For each parameter: the norm reads 4; the update reads 16, and writes 16 and a copy of 2. LAMB reads 12 again.
BYTES = {"adamw": 38, "lamb": 50}


class Weights(nn.ParameterList):
    def __init__(self, hidden: int, layers: int) -> None:
        config = engine.TransformerConfig(hidden_size=hidden, heads=hidden // 64)
        shapes = [
            (30528, hidden),
            *[parameter.shape for parameter in engine.create_layer(config).parameters()] * layers,
        ]
        super().__init__([torch.randn(shape, device=default_device()) for shape in shapes])

    def half_precision_parameters(self) -> list[Tensor]:
        return list(self)


def stand_in_backward(weights: Weights, gradients: list[Tensor]) -> Step:
    """Fills the gradients, which an update clears. Its time is taken off."""
    buffers = [weight.grad for weight in weights]
    return lambda: torch._foreach_copy_(buffers, gradients)


def engine_step(weights: Weights, gradients: list[Tensor], name: str) -> Step:
    trainer = engine.initialize(weights, {"precision": "bf16", "optimizer": {"name": name}})
    fill = stand_in_backward(weights, gradients)

    def step() -> None:
        fill()
        trainer.backward(weights[-1][0])
        trainer.step()

    return step


def torch_step(weights: Weights, gradients: list[Tensor]) -> Step:
    parameters = list(weights)
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    optimizer, fill = torch.optim.AdamW(parameters, fused=True), stand_in_backward(weights, gradients)
    return lambda: (fill(), nn.utils.clip_grad_norm_(parameters, 1.0), optimizer.step())


def main() -> None:
    device = default_device()
    print(hardware(device))
    print_header(["Model", "torch's clip + fused AdamW, ms", "AdamW, ms (of copy speed)", "LAMB, ms (of copy speed)"])
    for model, size in list(MODELS.items())[: 2 if device.type == "cuda" else 1]:
        theirs = Weights(*size)
        gradients = [torch.randn_like(weight) for weight in theirs]
        source = torch.cat([gradient.flatten() for gradient in gradients])
        steps = {name: engine_step(Weights(*size), gradients, name) for name in BYTES}
        steps["torch"] = torch_step(theirs, gradients)
        steps["backward"] = stand_in_backward(theirs, gradients)
        steps["copy"] = functools.partial(torch.empty_like(source).copy_, source)
        ms = compare(steps, device)
        net = {name: ms[name] - ms["backward"] for name in steps}
        ours = [f"{net[name]:.2f} ({count / 8 * ms['copy'] / net[name]:.0%})" for name, count in BYTES.items()]
        print_row([model, f"{net['torch']:.2f}", *ours])


if __name__ == "__main__":
    main()

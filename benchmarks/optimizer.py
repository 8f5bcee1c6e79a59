"""The Engine's update beside torch's optimizers, on the parameters of real models.

python -m benchmarks.optimizer [adamw] [muon]
"""

import functools
import sys

import torch
from torch import Tensor, nn

import bert_engine
from benchmarks.timing import Step, compare, default_device, graphed, hardware, print_header, print_row

MODELS = {"BERT-base": (768, 12), "BERT-large": (1024, 24)}
MUON_MODELS = {"ModernBERT-base": (768, 22, 1152), "ModernBERT-large": (1024, 28, 2624)}
# For each parameter: the norm reads 4; the update reads 16, and writes 16 and a copy of 2. LAMB reads 12 again.
BYTES = {"adamw": 38, "lamb": 50}


class Weights(nn.Module):
    def __init__(self, hidden: int, layers: int, gated: int | None = None) -> None:
        super().__init__()
        modern = {"intermediate_size": gated, "activation": "geglu"} if gated else {}
        with default_device():
            self.words = nn.Embedding(50368 if gated else 30528, hidden)
            config = {"hidden_size": hidden, "heads": hidden // 64, **modern}
            self.layers = nn.ModuleList(bert_engine.create_layer(config) for _ in range(layers))
            self.scale = nn.Parameter(torch.ones(()))

    def half_precision_parameters(self) -> list[Tensor]:
        return list(self.parameters())


def stand_in_backward(parameters: list[nn.Parameter]) -> Step:
    """Fills the gradients, which an update clears. Its time is taken off."""
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    buffers = [parameter.grad for parameter in parameters if parameter.grad is not None]
    return functools.partial(torch._foreach_copy_, buffers, [torch.randn_like(buffer) for buffer in buffers])


def engine_step(weights: Weights, name: str) -> Step:
    trainer = bert_engine.initialize(weights, {"precision": "bf16", "optimizer": {"name": name}})
    trainer.owns_weights = True
    fill = stand_in_backward(list(weights.parameters()))

    def loss_of() -> Tensor:
        fill()
        return weights.scale

    return lambda: trainer.train_step(loss_of, graph=True)


def torch_step(weights: Weights, muon: bool) -> Step:
    """Its Muon gets the matrices as a model keeps them, with Q, K and V in one, which is the quicker way for it."""
    parameters = list(weights.parameters())
    matrices = [parameter for parameter in weights.layers.parameters() if muon and parameter.dim() == 2]
    others = [parameter for parameter in parameters if not any(parameter is matrix for matrix in matrices)]
    optimizers: list[torch.optim.Optimizer] = [torch.optim.AdamW(others, fused=True, capturable=others[0].is_cuda)]
    optimizers += [torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw")] if muon else []
    fill = stand_in_backward(parameters)
    return lambda: (fill(), nn.utils.clip_grad_norm_(parameters, 1.0), [each.step() for each in optimizers])


def time_adamw(device: torch.device) -> None:
    print_header(["Model", "torch's clip + fused AdamW, ms", "AdamW, ms (of copy speed)", "LAMB, ms (of copy speed)"])
    for model, size in list(MODELS.items())[: 2 if device.type == "cuda" else 1]:
        theirs = Weights(*size)
        source = torch.cat([weight.detach().flatten() for weight in theirs.parameters()])
        steps = {name: engine_step(Weights(*size), name) for name in BYTES}
        steps["torch"] = torch_step(theirs, muon=False)
        steps["backward"] = stand_in_backward(list(theirs.parameters()))
        steps["copy"] = functools.partial(torch.empty_like(source).copy_, source)
        ms = compare(steps, device, seconds=0.2)
        net = {name: ms[name] - ms["backward"] for name in steps}
        ours = [f"{net[name]:.2f} ({count / 8 * ms['copy'] / net[name]:.0%})" for name, count in BYTES.items()]
        print_row([model, f"{net['torch']:.2f}", *ours])


def time_muon() -> None:
    print_header(["Model", "torch's clip + Muon + fused AdamW, ms", "The same in a CUDA graph", "Muon, ms"])
    for model, size in MUON_MODELS.items():
        theirs = Weights(*size)
        steps = {"torch": torch_step(theirs, muon=True), "ours": engine_step(Weights(*size), "muon")}
        steps |= {"graphed": graphed(steps["torch"]), "backward": stand_in_backward(list(theirs.parameters()))}
        ms = compare(steps, default_device(), seconds=0.3, rounds=5)
        print_row([model, *(f"{ms[name] - ms['backward']:.2f}" for name in ("torch", "graphed", "ours"))])


def main() -> None:
    device, asked = default_device(), sys.argv[1:] or ["adamw", "muon"]
    print(hardware(device))
    if "adamw" in asked:
        time_adamw(device)
    if "muon" in asked and device.type == "cuda":
        time_muon()


if __name__ == "__main__":
    main()

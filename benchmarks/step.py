"""A whole masked-LM training step beside the peers: 15% masked, dropout 0.1, clipping, AdamW on fp32 weights.

On a GPU it runs in bf16, and bert-engine and the tuned peer replay CUDA graphs. Compiling the peer takes minutes.
"""

import argparse
import gc
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

import engine
from benchmarks import peers
from benchmarks.timing import Step, compare, default_device, graphed, hardware, print_header, print_row
from engine.layer.packing import trust
from engine.models.bert import Bert, BertConfig

RATE, CLIPPING = 1e-4, 1.0


class Case(NamedTuple):
    name: str
    hidden: int
    layers: int
    batch: int
    seq: int


class Text(NamedTuple):
    ids: Tensor  # [batch, seq]
    masked: Tensor  # places in the flattened ids
    labels: Tensor


GPU_CASES = [
    Case("BERT-large", 1024, 24, 32, 512),
    Case("BERT-base", 768, 12, 32, 512),
    Case("BERT-base", 768, 12, 16, 128),
]
CPU_CASES = [Case("BERT-base", 768, 12, 4, 128)]


def ours(case: Case, text: Text) -> Step:
    device = text.ids.device
    layer = engine.TransformerConfig(hidden_size=case.hidden, heads=case.hidden // peers.HEAD_SIZE)
    with device:
        model = Bert(BertConfig(layer=layer, num_hidden_layers=case.layers))
        positions = torch.arange(case.seq).repeat(case.batch)
        starts = trust(torch.arange(0, text.ids.numel() + 1, case.seq, dtype=torch.int32))
    settings = {"device": str(device), "optimizer": {"lr": RATE}, "gradient_clipping": CLIPPING}
    trainer, types = engine.initialize(model, settings), torch.zeros_like(positions)

    def loss(ids: Tensor, masked: Tensor, labels: Tensor) -> Tensor:
        packing = {"position_ids": positions, "token_type_ids": types, "cu_seqlens": starts, "max_seqlen": case.seq}
        return model(ids, masked, labels, **packing).loss

    def step() -> object:
        graph = "step" if trainer.can_capture else None
        trainer.accumulate(loss, text.ids.flatten(), text.masked, text.labels, share=1.0, last=True, graph=graph)
        return trainer.update()

    return step


def _torch_step(model: nn.Module, loss: Callable[[], Tensor], on_gpu: bool, capturable: bool) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True, capturable=capturable)

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16, enabled=on_gpu, cache_enabled=False):
            value = loss()
        value.backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIPPING)
        optimizer.step()
        optimizer.zero_grad()

    return graphed(step) if capturable else step


def compiled(case: Case, text: Text) -> Step:
    with text.ids.device:
        model = peers.TunedBert(case.hidden, case.layers)
    torch.compiler.reset()
    forward = torch.compile(model, dynamic=False)
    return _torch_step(model, lambda: forward(*text), text.ids.is_cuda, capturable=text.ids.is_cuda)


def hugging_face(case: Case, text: Text) -> Step:
    from transformers import BertForMaskedLM

    with text.ids.device:
        model = BertForMaskedLM(peers.hugging_face_config(case.hidden, case.layers)).train()
    labels = torch.full_like(text.ids, -100).put_(text.masked, text.labels)
    return _torch_step(model, lambda: model(input_ids=text.ids, labels=labels).loss, text.ids.is_cuda, capturable=False)


CANDIDATES = {
    "bert-engine": ours,
    "tuned `torch.compile`": compiled,
    "Hugging Face eager": hugging_face,
}


def prepare(case: Case, device: torch.device, names: list[str]) -> tuple[dict[str, Step], dict[str, float]]:
    """Each candidate's step, and on a GPU the GiB that it had allocated at its peak."""
    ids = torch.randint(1000, peers.VOCABULARY, (case.batch, case.seq), device=device)
    masked = torch.randperm(ids.numel(), device=device)[: ids.numel() * 15 // 100]
    text, steps, peaks = Text(ids, masked, ids.flatten()[masked]), {}, {}
    for name in names:
        gc.collect()
        if ids.is_cuda:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
        steps[name] = CANDIDATES[name](case, text)
        if ids.is_cuda:
            for _ in range(4):
                steps[name]()
            peaks[name] = (torch.cuda.max_memory_allocated() - before) / 2**30
    return steps, peaks


def report(case: Case, times: dict[str, float], peaks: dict[str, float]) -> None:
    for name, time in times.items():
        speed, memory = f"{case.batch * case.seq / time * 1000:,.0f}", f"{peaks[name]:.1f}" if peaks else ""
        label = f"{case.name}, {case.batch} x {case.seq}" if name == "bert-engine" else ""
        print_row([label, name, f"{time:.2f}", f"{time / times['bert-engine']:.2f}x", speed, memory])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default=default_device())
    parser.add_argument("--cases", type=int, nargs="+", help="their numbers, from 0; default: all")
    parser.add_argument("--seconds", type=float, default=2.0, help="for each figure")
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    cases = GPU_CASES if arguments.device.type == "cuda" else CPU_CASES

    print(f"{hardware(arguments.device)}\n")
    print_header(["Model", "Program", "ms", "Against bert-engine", "Tokens a second", "Peak GiB"])
    for case in (cases[number] for number in arguments.cases or range(len(cases))):
        steps, peaks = prepare(case, arguments.device, list(CANDIDATES)[: 1 if arguments.no_peers else None])
        report(case, compare(steps, arguments.device, arguments.seconds), peaks)
        steps.clear()


if __name__ == "__main__":
    main()

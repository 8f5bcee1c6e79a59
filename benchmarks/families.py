"""A whole training step of DeBERTa-v3 and Qwen3 on a GPU beside transformers', on random weights.

All programs clip and take AdamW on fp32 weights, and compute in bf16. The loss is the mean square of each row's last
state. They run one after another, as no GPU holds them all.
"""

import argparse
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

import bert_engine
from benchmarks import masked_lm
from benchmarks.timing import Step, compare, default_device, hardware
from bert_engine.layer.packing import trust
from bert_engine.models.build import build_model
from bert_engine.models.huggingface import hf_config

DEBERTA_BASE = {
    "model_type": "deberta-v2",
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "relative_attention": True,
    "position_buckets": 256,
    "pos_att_type": "p2c|c2p",
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
    "position_biased_input": False,
}
DEBERTA_LARGE = DEBERTA_BASE | {
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "intermediate_size": 4096,
}
QWEN = {
    "model_type": "qwen3",
    "vocab_size": 151669,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 1e6,
    "use_cache": False,
}


class Case(NamedTuple):
    name: str
    settings: Mapping[str, Any]  # its config.json
    batch: int
    seq: int

    def random_ids(self) -> Tensor:
        return torch.randint(1000, 100_000, (self.batch, self.seq), device=default_device())


CASES = [
    Case("DeBERTa-v3-base", DEBERTA_BASE, 32, 512),
    Case("Qwen3-0.6B", QWEN, 32, 512),
    Case("DeBERTa-v3-base", DEBERTA_BASE, 8, 2048),
    Case("DeBERTa-v3-base", DEBERTA_BASE, 100, 150),
    Case("DeBERTa-v3-large", DEBERTA_LARGE, 32, 512),
]


def ours(case: Case, precision: str = "auto") -> Step:
    """Packed, and from a CUDA graph, as in a run."""
    ids, config = case.random_ids().flatten(), hf_config.from_json(case.settings, case.name)
    with ids.device:
        model = build_model(config.with_head("none").with_length(case.seq))
        positions = torch.arange(case.seq).repeat(case.batch)
        starts = trust(torch.arange(0, len(ids) + 1, case.seq, dtype=torch.int32))
    settings = {"precision": precision, "optimizer": {"lr": masked_lm.RATE}, "gradient_clipping": masked_lm.CLIPPING}
    trainer, last = bert_engine.initialize(model, settings), starts[1:].long() - 1
    trainer.owns_weights = True

    def loss(ids: Tensor) -> Tensor:
        return model(ids, positions, None, starts, case.seq, last).float().square().mean()

    return lambda: trainer.run_step(loss, ids, weight=1, graph=trainer.can_capture)


def hugging_face(case: Case, prepare: Callable[[Any], None] = lambda _: None) -> Step:
    from transformers import AutoConfig, AutoModel

    ids = case.random_ids()
    with ids.device:
        model = AutoModel.from_config(AutoConfig.for_model(**case.settings)).train()
    torch.compiler.reset()
    prepare(model)
    return masked_lm.torch_step(
        model, lambda: model(input_ids=ids)[0][:, -1].float().square().mean(), ids.is_cuda, False
    )


def compile_layers(model: Any) -> None:
    for layer in model.layers if hasattr(model, "layers") else model.encoder.layer:
        layer.compile(dynamic=False)


def take_disentangled_flash(model: Any) -> None:
    """The attention of the package of that name, with the rest of each layer compiled."""
    from disentangled_flash import optimize_deberta_training

    optimize_deberta_training(model, backend="triton")
    for layer in model.encoder.layer:
        for part in (layer.attention.output, layer.intermediate, layer.output):
            part.compile(dynamic=False)


PROGRAMS: dict[str, tuple[str, Callable[[Case], Step]]] = {
    "ours": ("bert-engine", ours),
    "fp8": ("bert-engine in FP8", functools.partial(ours, precision="fp8")),
    "portable": ("bert-engine without Hopper's kernels", lambda case: masked_lm.without_hopper(ours(case))),
    "compiled": ("Hugging Face, compiled by layer", functools.partial(hugging_face, prepare=compile_layers)),
    "flash": ("disentangled-flash", functools.partial(hugging_face, prepare=take_disentangled_flash)),
    "eager": ("Hugging Face eager", hugging_face),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)), help="their numbers, from 0")
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    parser.add_argument("--seconds", type=float, default=2.0, help="for each figure")
    arguments, device = parser.parse_args(), default_device()

    print(f"{hardware(device)}\n")
    masked_lm.print_steps_header()
    for case in (CASES[number] for number in arguments.cases):
        times, peaks = dict[str, float](), dict[str, float]()
        programs = [name for name in arguments.programs if name != "flash" or case.settings is not QWEN]
        for name, make in (PROGRAMS[program] for program in programs):
            step, peaks[name] = masked_lm.with_peak(functools.partial(make, case))
            times |= compare({name: step}, device, arguments.seconds, rounds=3)
            del step
        masked_lm.print_steps(f"{case.name}, {case.batch} x {case.seq}", case.batch * case.seq, times, peaks)


if __name__ == "__main__":
    main()

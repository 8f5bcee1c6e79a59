"""What the benchmarks of a whole masked-LM step share: clipping and AdamW on fp32 weights, in bf16 on a GPU."""

import contextlib
import gc
import io
import json
import os
import statistics
import tempfile
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

import bert_engine
from benchmarks.timing import Step, graphed, print_header, print_row
from bert_engine.layer.packing import trust
from bert_engine.native.cache import cache_folder

RATE, CLIPPING = 1e-4, 1.0


class Text(NamedTuple):
    ids: Tensor  # [batch, seq]
    masked: Tensor  # places in the flattened ids
    labels: Tensor

    @classmethod
    def random(cls, batch: int, seq: int, vocabulary: int, percent: int, device: torch.device) -> "Text":
        ids = torch.randint(1000, vocabulary, (batch, seq), device=device)
        masked = torch.randperm(ids.numel(), device=device)[: ids.numel() * percent // 100]
        return cls(ids, masked, ids.flatten()[masked])


def engine_step(model: nn.Module, text: Text, **changes: Any) -> Step:
    """Packed, and from a CUDA graph on a GPU, as in a run."""
    (batch, seq), device = text.ids.shape, text.ids.device
    positions = torch.arange(seq, device=device).repeat(batch)
    starts = trust(torch.arange(0, text.ids.numel() + 1, seq, dtype=torch.int32, device=device))
    settings = {"device": str(device), "optimizer": {"lr": RATE}, "gradient_clipping": CLIPPING}
    trainer, types = bert_engine.Engine(model, settings | changes, shards_weights=True), torch.zeros_like(positions)
    trainer.owns_weights = True

    def loss(ids: Tensor, masked: Tensor, labels: Tensor) -> Tensor:
        packing = {"position_ids": positions, "token_type_ids": types, "cu_seqlens": starts, "max_seqlen": seq}
        return model(ids, masked, labels, **packing).loss

    return lambda: trainer.run_step(
        loss, text.ids.flatten(), text.masked, text.labels, weight=1, graph=trainer.can_capture
    )


def without_hopper(step: Step) -> Step:
    """Each launch reads the variable, and a graph keeps what it was captured with."""
    return mock.patch.dict(os.environ, BERT_ENGINE_HOPPER="0")(step)


def pretraining(config: str, batch: int, seq: int, changes: Mapping[str, Any]) -> tuple[float, float]:
    """The milliseconds of a step of the `pretrain` command on a GPU, once its graph is captured, and the peak GiB."""
    release_memory()
    before = torch.cuda.memory_allocated() / 2**30
    settings = {"data.seq_length": seq, "data.cache": cache_folder() / "benchmarks", **changes}
    settings |= {"engine.optimizer.name": "adamw"}  # as the peers have
    settings |= {"train.steps": 30, "train.log_every": 5, "train.batch_size": batch, "train.micro_batch_size": batch}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        result = bert_engine.train(config, settings | {"output": folder})
        lines = [json.loads(line) for line in (result.output / "metrics.jsonl").read_text().splitlines()]
    lines = [line for line in lines if "tokens_per_second" in line][2:]
    speed = statistics.median(line["tokens_per_second"] for line in lines)
    return batch * seq / speed * 1000, lines[-1]["memory_gib"] - before


def torch_step(model: nn.Module, loss: Callable[[], Tensor], on_gpu: bool, capturable: bool) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True, capturable=capturable)

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16, enabled=on_gpu, cache_enabled=False):
            value = loss()
        value.backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIPPING)
        optimizer.step()
        optimizer.zero_grad()

    return graphed(step) if capturable else step


def hugging_face_step(model: nn.Module, text: Text) -> Step:
    labels = torch.full_like(text.ids, -100).put_(text.masked, text.labels)
    return torch_step(model.train(), lambda: model(input_ids=text.ids, labels=labels).loss, text.ids.is_cuda, False)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def with_peak(make: Callable[[], Step]) -> tuple[Step, float]:
    """The step on a GPU, and the GiB that it had allocated at its peak."""
    release_memory()
    before, step = torch.cuda.memory_allocated(), make()
    for _ in range(4):
        step()
    return step, (torch.cuda.max_memory_allocated() - before) / 2**30


def print_steps_header() -> None:
    print_header(["Model", "Program", "ms", "Against the first", "Tokens a second", "Peak GiB"])


def print_steps(label: str, tokens: int, times: Mapping[str, float], peaks: Mapping[str, float]) -> None:
    first = next(iter(times))
    for name, time in times.items():
        speed, memory = f"{tokens / time * 1000:,.0f}", f"{peaks[name]:.1f}" if peaks else ""
        print_row([label if name == first else "", name, f"{time:.2f}", f"{time / times[first]:.2f}x", speed, memory])

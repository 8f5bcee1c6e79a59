"""The baseline for learning: a small ModernBERT in tuned PyTorch, with Muon, and the whole step in one CUDA graph.

Its recipe joins the best of each lever that was tried on it: the rate, 30% masks, 128 rows, and the decoder's bias from
token frequencies.
"""

import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.modern_peers import Size, TunedModernBert, everywhere
from benchmarks.timing import graphed
from bert_engine.data.corpus import Corpus

STEPS, ROWS, LENGTH, RATE, DECAY, WARMUP = 1800, 128, 128, 5e-3, 0.01, 0.05
SIZE = Size(hidden=512, intermediate=1344, layers=8, heads=8)
_TEXT = LENGTH - 2  # tokens between a row's cls and sep


class Rows:
    """Cut and masked on the device, 80/10/10."""

    def __init__(self, corpus: Corpus, ids: np.ndarray) -> None:
        ordinary = ~corpus.tokenizer.is_special
        self.tokens = torch.tensor(ids[ordinary[ids]].astype(np.int64))
        self._words, self._special = torch.tensor(np.flatnonzero(ordinary)), corpus.tokenizer.special

    def masked(self, starts: Tensor, ratio: float) -> tuple[Tensor, Tensor, Tensor]:
        rows, special = len(starts), self._special
        text = self.tokens[starts[:, None] + torch.arange(_TEXT)]
        ids = F.pad(F.pad(text, (1, 0), value=special.cls), (0, 1), value=special.sep)
        columns = torch.rand(rows, _TEXT).topk(round(ratio * _TEXT)).indices + 1
        places = (columns + LENGTH * torch.arange(rows)[:, None]).flatten()
        labels, lot = ids.view(-1)[places], torch.rand(len(places))
        others = self._words[torch.randint_like(labels, len(self._words))]
        shown = torch.where(lot < 0.8, special.mask, torch.where(lot < 0.9, others, labels))
        return ids.view(-1).scatter(0, places, shown).view_as(ids), places, labels


def muon(matrices: dict[str, nn.Parameter]) -> Callable[[Tensor], None]:
    """One update at a rate on AdamW's scale, batched by kind. Q, K, V and the two gated halves count separately."""
    kinds: dict[str, list[Tensor]] = {}
    for name, weight in matrices.items():
        kinds.setdefault(name.split(".")[-2], []).append(weight)
    momenta = {kind: torch.zeros(len(group), *group[0].shape) for kind, group in kinds.items()}

    def update(rate: Tensor) -> None:
        for kind, group in kinds.items():
            gradient = torch.stack([weight.grad for weight in group if weight.grad is not None])
            x = gradient.lerp_(momenta[kind].lerp_(gradient, 0.05), 0.95).bfloat16()
            x = x.view(len(group) * {"qkv": 3, "up": 2}.get(kind, 1), -1, x.shape[-1])
            tall = x.shape[1] > x.shape[2]
            x = x.mT if tall else x
            x = x / x.norm(dim=(1, 2), keepdim=True).clamp_min(1e-7)
            for _ in range(5):
                gram = x @ x.mT
                x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            change = (x.mT if tall else x).reshape_as(gradient).float() * (-0.2 * x.shape[2] ** 0.5 * rate)
            torch._foreach_mul_(group, 1 - rate * DECAY)
            torch._foreach_add_(group, change.unbind())

    return update


def train(corpus: Corpus, stops: Sequence[int]) -> list[tuple[int, float, float]]:
    """The step, the seconds and the validation loss after each of `stops`. Compiling and capturing are not counted."""
    with torch.device("cuda"), sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        torch.manual_seed(0)
        text, valid = Rows(corpus, corpus.train.ids), Rows(corpus, corpus.valid.ids)
        model = TunedModernBert(SIZE, LENGTH, everywhere, vocabulary=-(-corpus.tokenizer.vocab_size // 64) * 64)
        model.bias.data = ((torch.bincount(text.tokens, minlength=len(model.bias)) + 1) / len(text.tokens)).log()
        rate, steps = torch.zeros(()), max(stops)
        replay = graphed(_step(model, text, rate))  # at a rate of zero

        curve, seconds, done = [], 0.0, 0
        for stop in stops:
            torch.cuda.synchronize()
            started = time.perf_counter()
            for number in range(done, stop):
                rate.fill_(RATE * min((number + 1) / (WARMUP * steps), 1, (1 - number / steps) / (1 - WARMUP)))
                replay()
            torch.cuda.synchronize()
            seconds, done = seconds + time.perf_counter() - started, stop
            curve.append((stop, seconds, _validation_loss(model, valid)))
        return curve


def _loss(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        return model(*batch)


def _step(model: nn.Module, text: Rows, rate: Tensor) -> Callable[[], None]:
    named = dict(model.named_parameters())
    matrices = {name: weight for name, weight in named.items() if weight.ndim == 2 and name.startswith("layers")}
    rest = [weight for name, weight in named.items() if name not in matrices]
    groups = [
        {"params": [weight for weight in rest if weight.ndim == 2], "weight_decay": DECAY},
        {"params": [weight for weight in rest if weight.ndim < 2], "weight_decay": 0},
    ]
    adam, update = torch.optim.AdamW(groups, rate, (0.9, 0.98), 1e-6, fused=True, capturable=True), muon(matrices)

    def step() -> None:
        _loss(model, text.masked(torch.randint(len(text.tokens) - LENGTH, (ROWS,)), 0.3)).backward()
        with torch.no_grad():
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            adam.step()
            update(rate)
        model.zero_grad()

    return step


def _validation_loss(model: nn.Module, valid: Rows) -> float:
    """Eagerly, which spares compiling for other shapes."""
    with torch.random.fork_rng(), torch.no_grad(), torch.compiler.set_stance("force_eager"):
        torch.manual_seed(1)
        parts = [part for part in torch.arange(0, len(valid.tokens) - LENGTH, _TEXT).split(ROWS) if len(part) == ROWS]
        return sum(_loss(model, valid.masked(part, 0.15)).item() for part in parts) / len(parts)

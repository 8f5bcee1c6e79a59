"""Drives the fused optimizer, whose rate, step and loss scale live on the device."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bert_engine.native import extension
from bert_engine.runtime.config import EngineConfig
from bert_engine.runtime.distributed.reduction import Reduction
from bert_engine.runtime.distributed.sharding import Sharding, sharding_pays
from bert_engine.runtime.distributed.world import World
from bert_engine.runtime.optimizers.adamw import AdamW
from bert_engine.runtime.optimizers.groups import assign
from bert_engine.runtime.optimizers.lamb import Lamb
from bert_engine.runtime.optimizers.muon import Muon
from bert_engine.runtime.optimizers.rule import Rule, Treatment
from bert_engine.runtime.optimizers.sharded import ShardedKernels
from bert_engine.runtime.overlap import UpdateOverlap
from bert_engine.runtime.preparation import fused_layers
from bert_engine.runtime.reports import PendingReport, Scalars
from bert_engine.runtime.slots import Slot

_RULES: dict[str, type[Rule]] = {"adamw": AdamW, "lamb": Lamb, "muon": Muon}
# Trained weights in the fused layers. A smaller update is too short to repay the overlap's further launches.
LARGE_UPDATE = 2**25
_FIRST_LOSS_SCALE = 2.0**16
_MOST_SKIPPED_IN_A_ROW = 32  # enough for the loss scale to fall from its highest to 1
# Steps between an update and the look at its report. Fixed, so that all processes stop at the same step.
_REPORT_LAG = 8
_SAVED = ("step", "nominal_weight", "skipped_steps", "skipped_in_a_row")
_SAVED_FOR_FP16 = ("loss_scale", "steps_at_this_scale")


class Optimizer:
    def __init__(self, config: EngineConfig, world: World, dynamic_loss_scale: bool, shards_weights: bool) -> None:
        self._config, self._world, settings = config, world, config.optimizer
        lowest_trust, highest_trust = settings.trust_ratio or (0, math.inf)
        self._settings = extension().UpdateSettings(
            peak_rate=settings.lr,
            beta1=settings.betas[0],
            beta2=settings.betas[1],
            eps=settings.eps,
            bias_correction=settings.bias_correction,
            lowest_trust=lowest_trust,
            highest_trust=highest_trust,
            momentum=settings.momentum,
            clipping=config.gradient_clipping or 0,
            dynamic_loss_scale=dynamic_loss_scale,
        )
        self._first = Scalars(loss_scale=_FIRST_LOSS_SCALE if dynamic_loss_scale else 1)
        self._saved = _SAVED + _SAVED_FOR_FP16 if dynamic_loss_scale else _SAVED
        self._scalars = torch.tensor(self._first, dtype=torch.float64, device=world.device)
        self._scalar = dict(zip(Scalars._fields, self._scalars, strict=True))
        self._unchecked: deque[PendingReport] = deque()
        self._rules: list[Rule] = []
        self.sharding: Sharding | None = None  # decided when it is first bound
        self.overlap: UpdateOverlap | None = None
        self.overwritten: dict[int, Tensor] = {}  # the gradients that `launch` may leave stale, by a parameter's id
        self._shards_weights = shards_weights

    def bind(self, module: nn.Module, slots: Sequence[Slot], totals: Tensor, reduction: Reduction | None) -> None:
        """Gives each trained slot the state that its rule keeps, and makes the kernels' table of them."""
        treatments = assign(module, self._config.optimizer, check=not self._rules)
        trained = [slot for slot in slots if slot.gradient is not None]
        if reduction and not self._rules and self._should_shard(trained, treatments):
            self.sharding = Sharding(*self._world.local_group())
        if self.sharding:
            whole = {key for key, treatment in treatments.items() if _RULES[treatment.rule].needs_whole_matrices}
            halved = {key for key, treatment in treatments.items() if treatment.is_hidden and self._shards_weights}
            self.sharding.distribute(slots, whole, halved)
        layers, members = fused_layers(module), defaultdict(list)
        self.overwritten = self._worth_overwriting(layers, trained)
        for slot in trained:
            treatment = treatments[id(slot.parameter)]._replace(is_overwritten=id(slot.parameter) in self.overwritten)
            slot.allocate_moments(_RULES[treatment.rule].keeps_variance)
            members[treatment.rule].append((slot, treatment))
        self._rules, self._totals = [_RULES[name](takers) for name, takers in members.items()], totals

        row_of = extension().OptimizedParameter
        updated = [row for rule in self._rules for row in rule.rows()]
        rounded = [row_of(**s.weights()) for s in slots if s.has_copies() and (s.gradient is None or self.sharding)]
        if self.sharding and reduction:
            filler = row_of(totals.new_zeros(1), None, None, None)  # A table needs an element; a share may have none.
            update, rounding = self._table([*updated, filler]), self._table(rounded) if rounded else None
            self._kernels: Any = ShardedKernels(update, rounding, self.sharding, reduction.gradients)
        else:
            self._kernels = self._table(rounded + updated)
            frozen = [slot for slot in slots if slot.has_copies() and slot.gradient is None]
            in_parts = set(members) == {"adamw"} and not any(slot.fp8 for slot in slots)
            rows = [slot.parameter for slot in (*frozen, *trained)]
            self.overlap = UpdateOverlap(layers, rows) if in_parts and self.overwritten else None

    def _worth_overwriting(self, layers: Sequence[nn.Module], trained: Sequence[Slot]) -> dict[int, Tensor]:
        """A gradient that is overwritten is neither cleared nor read for adding to, which saves 8 bytes a weight."""
        own = {id(parameter) for layer in layers for parameter in layer.parameters(recurse=False)}
        found = {id(s.parameter): s.gradient for s in trained if id(s.parameter) in own and s.gradient is not None}
        is_large = sum(gradient.numel() for gradient in found.values()) >= LARGE_UPDATE
        return found if is_large and self._scalars.is_cuda and not self.sharding else {}

    def _table(self, rows: list[Any]) -> Any:
        return extension().Optimizer(rows, self._settings, self._scalars, self._totals)

    def _should_shard(self, trained: Sequence[Slot], treatments: Mapping[int, Treatment]) -> bool:
        if self._config.shard != "auto":
            return self._config.shard
        rules = [(_RULES[treatments[id(slot.parameter)].rule], slot.weight) for slot in trained]
        state_bytes = sum(weight.nbytes * (1 + rule.keeps_variance) for rule, weight in rules)
        return sharding_pays(self._world, state_bytes, sum(weight.numel() for rule, weight in rules if rule is Muon))

    def round_copies(self) -> None:
        self._kernels.round_copies()

    def expect_weight(self, total: Tensor) -> Tensor:
        """Sets the power of two by which backward divides, from an estimate of a step's weight. Steps may raise it.

        Returns the factor that brings earlier gradients to the new scale.
        """
        nominal = torch.where(total > 0, total.log2().floor().exp2(), 1)
        factor = self._scalar["nominal_weight"] / nominal
        self._scalar["nominal_weight"].copy_(nominal)
        return factor

    def weigh(self, loss: Tensor, weight: float | Tensor) -> Tensor:
        """Counts a micro-batch into the step's totals, and returns the multiple of `loss` to differentiate."""
        weights, weighted_losses = self._totals
        weights.add_(weight)
        if isinstance(weight, Tensor):
            weighted_losses.add_(torch.where(weight == 0, 0, loss.detach() * weight))  # A mean over nothing is NaN.
        else:
            weighted_losses.add_(loss.detach(), alpha=weight)
        # A product, since handing `backward` a gradient to start from makes torch import sympy, which takes seconds.
        return loss * (self._scalar["loss_scale"] / self._scalar["nominal_weight"] * weight)

    def set_step(self, step: int) -> None:
        self._scalar["schedule_factor"].fill_(self._config.schedule.factor(step))

    def launch(self, overlap: UpdateOverlap | None = None, leaves_stale: bool = False) -> None:
        """The update's work on the device, which a CUDA graph may hold. It comes between `set_step` and `report`."""
        self._kernels.leave_stale(leaves_stale)
        self._kernels.measure()
        self._kernels.decide()
        for rule in [overlap] if overlap else self._rules:
            rule.apply(self._kernels)
        self._kernels.finish()

    def report(self) -> PendingReport:
        self._unchecked.append(PendingReport(self._scalars))
        return self._unchecked[-1]

    def raise_if_diverged(self) -> None:
        if len(self._unchecked) > _REPORT_LAG:
            report = self._unchecked.popleft().result()
            if report.skipped_in_a_row >= _MOST_SKIPPED_IN_A_ROW:
                raise report.diverged()

    def scalars_to_save(self) -> dict[str, float]:
        return {name: self._scalar[name].item() for name in self._saved}

    def load_scalars(self, saved: dict[str, float]) -> None:
        """A loss scale is taken only from fp16 to fp16."""
        scalars = self._first._replace(**{name: saved[name] for name in self._saved if name in saved})
        self._scalars.copy_(torch.tensor(scalars, dtype=torch.float64))
        self._unchecked.clear()

"""The Engine: trains any module with the fused optimizer, in mixed precision, on one device or several."""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from bert_engine.native import extension
from bert_engine.ops.amp import overwriting, use_buffers
from bert_engine.runtime import checkpoint, checks, preparation, state
from bert_engine.runtime.accumulation import Accumulation
from bert_engine.runtime.config import ConfigSource, read_config
from bert_engine.runtime.distributed.replicas import check_weights_agree
from bert_engine.runtime.distributed.world import join_world
from bert_engine.runtime.graphs import Graphs
from bert_engine.runtime.inputs import cloned, moved, signature
from bert_engine.runtime.optimizers.optimizer import Optimizer
from bert_engine.runtime.overlap import UpdateOverlap
from bert_engine.runtime.parameters import Parameters
from bert_engine.runtime.precision import HALF_TYPES, resolved, set_precision
from bert_engine.runtime.randomness import Position, Randomness
from bert_engine.runtime.reports import PendingReport

T = TypeVar("T")
LossFunction = Callable[..., Tensor]


class Engine:
    """Made by `initialize`. Hand `train_step` a loss function; or call it, then `backward`, then `step`."""

    def __init__(self, module: nn.Module, config: ConfigSource = None, *, shards_weights: bool = False) -> None:
        """A run sets `shards_weights`, which lets a sharded optimizer turn the module's matrices into half precision.

        The caller must then read the weights through `trained_weights`, and set them only through `load_checkpoint`.
        """
        checks.check_kind(module)
        self.module, self.config = module, read_config(config)
        home = next((parameter.device for parameter in module.parameters()), None)
        self.world = join_world(self.config.device, home, self.config.peer_timeout)
        self.world.on_all(extension, patient=True)
        self.device = self.world.device
        self.precision = resolved(self.config.precision, self.device)
        set_precision(module, self.precision, self.device)
        self.steps = 0  # finished ones, skipped or not
        self.owns_weights = False  # the caller's promise to edit none through `.data`, which saves a pass over them
        self._seed, self._randomness = self.config.seed, Randomness(self.device)
        self._optimizer = Optimizer(self.config, self.world, self.precision == "fp16", shards_weights)
        self._parameters = Parameters(module, self.world, self.precision, self._optimizer)
        self._state = state.State(self._parameters, self.world, self._optimizer.sharding)
        self._start_step()
        preparation.set_layer_options(module, self.config.layer_options())
        self._weight = torch.zeros((), dtype=torch.float64, device=self.device)  # where graphs read a micro-batch's
        self._graphs, self._graphs_generation = Graphs(self.device), -1
        self._eval_mode, self._is_computing = checks.EvalModeWarning(module), False

    # With a loss function.

    def train_step(
        self, loss_of: LossFunction, *inputs: Any, weight: float | Tensor = 1, graph: Hashable = None
    ) -> PendingReport:
        """Is `accumulate` for a step's last micro-batch, and `update`. Outside torchrun one graph holds both."""
        weight = checks.checked_weight(weight, self.device)
        if self.world.distributed or not (_counts(weight) and self._uses_graph(graph, inputs)):
            self.accumulate(loss_of, *inputs, weight=weight, last=True, graph=graph)
            return self.update()
        self._follow_module(untraceable_edits=not self.owns_weights)
        self._optimizer.set_step(self.steps)
        self._run_micro_batch(loss_of, inputs, weight, graph, last=True, updates=True)
        return self._end_step()

    def run_step(
        self, loss_of: LossFunction, *inputs: Any, weight: float, graph: Hashable, short: bool = False
    ) -> PendingReport:
        """`train_step` for a run, which changes neither its module nor a `.grad`, and reaches all layers in each step.

        The layers' gradients are not cleared until another call needs that. A `short` step's forward starts beside the
        update before, and does not wait for the caller's stream. So its inputs must come from the host, and nothing but
        a fused layer's own forward may read that layer's parameters.
        """
        if self._progress.begun or weight <= 0 or not self._uses_graph(graph, inputs):
            return self.train_step(loss_of, *inputs, weight=weight, graph=graph)
        optimizer, parameters = self._optimizer, self._parameters
        self._follow_weights(untraceable_edits=not self.owns_weights)
        overlap = optimizer.overlap if short and self.precision in HALF_TYPES else None  # Only copies show an edit.
        updates = not (overlap or self.world.distributed)
        optimizer.set_step(self.steps)
        with overlap.early((self.steps, parameters.rewrites)) if overlap else nullcontext():
            self._run_micro_batch(
                loss_of, inputs, weight, graph, last=True, updates=updates, overwrites=True, overlap=overlap
            )
        if overlap:
            optimizer.launch(overlap, leaves_stale=True)
            overlap.allow_early_start((self.steps + 1, parameters.rewrites))
        elif not updates:
            self._launch_update(leaves_stale=True)
        parameters.stale = optimizer.overwritten.values()
        return self._end_step()

    def accumulate(
        self,
        loss_of: LossFunction,
        *inputs: Any,
        weight: float | Tensor = 1,
        last: bool = False,
        graph: Hashable = None,
    ) -> None:
        """Runs the forward and backward of `loss_of(*inputs)`, a mean over `weight` items.

        Any number may come before an `update`. `last` starts the sum over the processes, so `update` must follow.
        `graph` runs it from a CUDA graph: True, or a key that tells apart all that the graph would bake in.
        """
        weight = checks.checked_weight(weight, self.device)
        if _counts(weight):
            graph = graph if self._uses_graph(graph, inputs) else None
            self._follow_module(untraceable_edits=not self.owns_weights)
            self._run_micro_batch(loss_of, inputs, weight, graph, last=last, updates=False)
            self._parameters.mark_gathered()
        self._progress.begun = True
        self._progress.end_micro_batch()

    def update(self) -> PendingReport:
        """Ends the step. Every process calls it, also one that had no micro-batch."""
        self._follow_module(untraceable_edits=False)
        if not self._progress.reduced:
            with self._progress.summing(last=True):
                self._progress.backward([], 0, last=True)
        self._optimizer.set_step(self.steps)
        self._launch_update(leaves_stale=False)
        return self._end_step()

    def preview(self, function: Callable[..., T], *inputs: Any, ahead: int = 0, graph: Hashable = None) -> T:
        """Runs `function(*inputs)` without gradients, with the dropout of the micro-batch `ahead` after the next."""
        self._follow_module(untraceable_edits=not (self.owns_weights or self._is_computing))
        self._forbid_early_start()  # Its graphs share their memory.
        count = 1 if ahead else self._progress.forwards["training"] + 1
        position = (self.steps, self._progress.micro_batches + ahead, self.world.rank, True, count)
        with torch.no_grad(), self._seeded(position), self._computing():
            if not self._uses_graph(graph, inputs):
                return function(*moved(inputs, self.device))
            result = self._replay("preview", function, function, inputs, graph)
            return cloned(result)

    def abandon_step(self) -> None:
        """Goes back to the end of the last finished step."""
        self._parameters.clear_gradients()
        self._forbid_early_start()
        self._start_step()

    @property
    def can_capture(self) -> bool:
        return self.device.type == "cuda"

    @property
    def is_sharded(self) -> bool:
        return self._optimizer.sharding is not None

    # The three calls, for a loop that computes its loss itself.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the module on the Engine's device, in its precision and with its random numbers."""
        args, kwargs = moved((args, kwargs), self.device)
        self._follow_module(untraceable_edits=not self.owns_weights)
        recording = torch.is_grad_enabled()
        if recording:
            self._eval_mode.note_forward(self._modes())
        if self.module.training:
            position = self._next_position("training" if recording else "no_grad")
            position = self._randomness.repeated(position, no_grad=not recording)
        else:
            position = self._next_position("evaluation")
        with self._seeded(position), self._computing():
            return self.module(*args, **kwargs)

    def backward(self, loss: Tensor, weight: float | Tensor = 1) -> None:
        """`loss` is a mean over `weight` items. A step follows the mean over all items, on all devices."""
        weight = checks.checked_weight(weight, self.device)
        losses = [checks.checked_loss(loss).to(self.device)] if _counts(weight) else []
        self._parameters.follow_module()
        self._eval_mode.note_backward()
        self._progress.begin(weight * self.config.accumulation_steps * self.world.size)
        last = self._progress.micro_batches + 1 >= self.config.accumulation_steps
        with self._randomness.locked(), self._progress.summing(last):  # A recomputed forward sets the generators.
            self._progress.backward(losses, weight, last)
        self._parameters.mark_gathered()

    def step(self) -> PendingReport | None:
        """Ends a micro-batch. Each `accumulation_steps`-th call updates the weights, and returns that step's report."""
        if not self._progress.begun and self.world.size == 1:
            raise RuntimeError(
                "step() needs a backward(loss) of the Engine's before it; loss.backward() does not count"
            )
        self._progress.begun = True
        self._progress.end_micro_batch()
        return self.update() if self._progress.micro_batches >= self.config.accumulation_steps else None

    # For either.

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Goes around calls of the module that have no effect on training, and need no other process."""
        modes = [(module, module.training) for module in self.module.modules()]
        self._follow_module(untraceable_edits=True)
        self.module.eval()
        try:
            with torch.no_grad(), self._seeded(self._next_position("evaluation")), self._computing():
                yield
        finally:
            for module, mode in modes:
                module.training = mode

    def save_checkpoint(
        self, folder: checkpoint.Folder, notes: Mapping[str, Any] | None = None, frozen: bool = True
    ) -> None:
        """Every process calls it, and the first one writes. `notes` is JSON of the caller's.

        Without `frozen`, weights that were never trained are left out, and a module must have them to load it.
        """
        contents = self.checkpoint_contents(notes, frozen, Tensor.cpu)
        self.world.on_main(lambda: checkpoint.write_checkpoint(folder, contents))

    def checkpoint_contents(
        self, notes: Mapping[str, Any] | None, frozen: bool, copy: state.Copy
    ) -> checkpoint.Contents:
        """Every process calls it. The first gets a `copy` of each tensor, and the others get none."""
        self._parameters.follow_module()
        progress, world = self._progress, self.world
        half_done = world.any(progress.begun)
        if half_done:
            progress.agree_on_scale()
        check_weights_agree(self._parameters.slots, world)
        left_out = {} if frozen else {name: state.checksum(weight) for name, weight in self._state.untrained().items()}
        with world.waiting():
            weights = self._state.collect_weights(left_out, copy)
            optimizer = self._state.collect_optimizer(half_done, progress.reduced, copy)
        own = {
            "seed": self._seed,
            "micro_batches": progress.micro_batches,
            "half_done": half_done,
            "scalars": self._optimizer.scalars_to_save(),
            "optimizer": self.config.optimizer.model_dump(),
            "schedule": self.config.schedule.model_dump(),
        }
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()  # `copy` may only have queued its work.
        return checkpoint.Contents(self.steps, own, dict(notes or {}), weights, optimizer, left_out)

    def checkpoint_sizes(self, frozen: bool) -> list[int]:
        """Returns the bytes of each tensor that `checkpoint_contents` copies between steps."""
        return self._state.sizes(() if frozen else self._state.untrained())

    def trained_weights(self) -> dict[str, Tensor]:
        """All processes call it. The first gets the `state_dict` less what was never trained; the rest get none."""
        with self.world.waiting():
            return self._state.collect_weights(
                self._state.untrained(), Tensor.cpu if self.is_sharded else Tensor.detach
            )

    def load_checkpoint(self, folder: checkpoint.Folder) -> dict[str, Any]:
        """Every process calls it, however many saved. Returns the notes. An error leaves the Engine as it was."""
        self._parameters.follow_module()
        saved = self.world.on_all(lambda: self._state.read(folder, self.config.optimizer.name))
        self._state.load_weights(saved)
        self._follow_module(untraceable_edits=True)
        self._state.load_optimizer(saved.optimizer)
        self._optimizer.load_scalars(saved.engine["scalars"])
        self.steps, self._seed = saved.step, saved.engine["seed"]
        self._start_step(has_scale=saved.engine["half_done"])
        self._progress.micro_batches, self._progress.begun = saved.engine["micro_batches"], saved.engine["half_done"]
        if self._progress.begun:
            self._parameters.mark_gathered()
        return saved.notes

    def _run_micro_batch(
        self,
        loss_of: LossFunction,
        inputs: Sequence[Any],
        weight: float | Tensor,
        graph: Hashable,
        *,
        last: bool,
        updates: bool,
        overwrites: bool = False,
        overlap: UpdateOverlap | None = None,
    ) -> None:
        def work(*inputs: Any) -> None:
            with self._computing(), overlap.awaiting_weights() if overlap else nullcontext():
                loss = loss_of(*inputs)
            with overwriting(self._optimizer.overwritten if overwrites else {}):
                self._progress.backward([checks.checked_loss(loss)], self._weight, last)
            if updates:
                self._optimizer.launch(leaves_stale=overwrites)

        self._eval_mode.note_forward(self._modes())
        self._eval_mode.note_backward()
        self._weight.fill_(weight)
        if self.steps == 0:
            self._progress.begin((self._weight * self.world.size).clamp(min=1))  # Weights below 1 are shares of a step.
        with self._seeded(self._next_position("training")), self._progress.summing(last):
            if graph is None:
                work(*moved(inputs, self.device))
            else:
                kind = "step" if updates else "last micro-batch" if last and self.world.distributed else "micro-batch"
                self._replay((kind, overwrites, bool(overlap)), loss_of, work, inputs, graph)
                self._progress.graphed = True

    def _launch_update(self, leaves_stale: bool) -> None:
        launch = functools.partial(self._optimizer.launch, leaves_stale=leaves_stale)
        if self._progress.graphed and not self.is_sharded:  # No graph holds a collective.
            with self._randomness.locked():
                self._graphs.run(None, launch, (), family=("update", leaves_stale))
        else:
            with self.world.waiting():
                launch()

    def _uses_graph(self, graph: Hashable, inputs: Sequence[Any]) -> bool:
        """The inputs are checked on any device, so that a program which runs on a CPU also does on a GPU."""
        if graph is None or graph is False:
            return False
        data: list[Any] = []
        signature(tuple(inputs), data)
        for item in data:
            if graph is True and not isinstance(item, Tensor):
                raise TypeError(f"graph=True cannot see the sizes of a {type(item).__name__}; pass them as graph=key")
        # A graph's copy of an input would take that input's gradient.
        return self.can_capture and not any(getattr(item, "requires_grad", False) for item in data)

    def _replay(
        self, kind: Hashable, function: Any, work: Callable[..., T], inputs: Sequence[Any], graph: Hashable
    ) -> T:
        """With a key of the caller's, a function that is made anew for each call is still the same."""
        identity = function if graph is True else _code_of(function)
        return self._graphs.run(graph, work, inputs, family=(kind, identity, self._modes()))

    def _follow_module(self, *, untraceable_edits: bool) -> None:
        self._parameters.follow_module()
        self._follow_weights(untraceable_edits=untraceable_edits)

    def _follow_weights(self, *, untraceable_edits: bool) -> None:
        self._parameters.round_copies(always=untraceable_edits)
        if self._graphs_generation != self._parameters.generation:
            self._graphs = Graphs(self.device, always_warm_up=bool(self.config.test_gemm))
            self._graphs_generation = self._parameters.generation

    def _forbid_early_start(self) -> None:
        if self._optimizer.overlap:
            self._optimizer.overlap.allow_early_start(None)

    def _modes(self) -> tuple[bool, ...]:
        return tuple([module.training for module in self._parameters.modules])

    def _next_position(self, kind: str) -> Position:
        """A second forward of a micro-batch gets other dropout than the first, and an evaluation shifts neither."""
        progress = self._progress
        progress.forwards[kind] += 1
        return self.steps, progress.micro_batches, self.world.rank, kind == "training", progress.forwards[kind]

    def _seeded(self, position: Position) -> AbstractContextManager[None]:
        return self._randomness.seeded((self._seed, *position))

    @contextmanager
    def _computing(self) -> Iterator[None]:
        half_type, nested = HALF_TYPES.get(self.precision), self._is_computing
        # No cache of casts, which a CUDA graph cannot have.
        autocast = torch.autocast(self.device.type, half_type, enabled=half_type is not None, cache_enabled=False)
        self._is_computing = True
        try:
            with autocast, use_buffers({} if nested else self._parameters.buffers):
                yield
        finally:
            self._is_computing = nested

    def _end_step(self) -> PendingReport:
        report = self._optimizer.report()
        self._parameters.mark_updated()
        self.steps += 1
        self._start_step()
        self._optimizer.raise_if_diverged()
        return report

    def _start_step(self, has_scale: bool = False) -> None:
        self._progress = Accumulation(self._parameters, self._optimizer, self.world, not (self.steps or has_scale))
        self._randomness.forget_no_grad_forwards()


def initialize(model: nn.Module, config: ConfigSource = None) -> Engine:
    """Returns an Engine that trains `model`, which it moves to its device. Under torchrun it joins the others."""
    return Engine(model, config)


def _counts(weight: float | Tensor) -> bool:
    return isinstance(weight, Tensor) or weight > 0


def _code_of(function: Any) -> Hashable:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__code__", function)

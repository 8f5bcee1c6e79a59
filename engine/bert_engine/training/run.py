"""A run, from a config to a model."""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from bert_engine.config.files import dump_config
from bert_engine.config.run import C, RunConfig
from bert_engine.inference.predictor import Predictor
from bert_engine.native import extension
from bert_engine.native.build import check_can_build
from bert_engine.native.target import Target
from bert_engine.runtime.config import LAYER_OPTIONS
from bert_engine.runtime.distributed.world import World, join_world
from bert_engine.runtime.engine import Engine
from bert_engine.runtime.precision import resolved
from bert_engine.support.atomic import replacing
from bert_engine.support.errors import UserError
from bert_engine.training import export, lora, origin, setup
from bert_engine.training.checkpoints.best import kept_metrics
from bert_engine.training.checkpoints.resume import with_total_steps
from bert_engine.training.folder import RunFolder
from bert_engine.training.logging.display import Display
from bert_engine.training.loop import Loop
from bert_engine.training.planning import Planned, RunPlan, make_plan
from bert_engine.training.signals import StopRequests
from bert_engine.training.validation import Callback


@dataclass(frozen=True)
class Result:
    output: Path  # the run's folder
    model: Path  # the folder that Hugging Face loads
    metrics: dict[str, Any]  # those of `model`: its step's lines in metrics.jsonl, of training and of validation
    metric: str = "valid_loss"  # the key in `metrics` by which runs compare


class OutOfMemory(UserError):
    """The run does not fit its device."""


def run(config: RunConfig, callback: Callback | None = None) -> Result:
    """Starts the run, or goes on with it. Under torchrun every process calls it."""
    world = join_world(config.engine.device, timeout=config.engine.peer_timeout)
    config = on_this_device(config, world)
    folder, display, stop = RunFolder(config.output), Display(quiet=not world.is_main), StopRequests(world)
    with ExitStack() as stack, _in_plain_words(config), repeatable(config):
        world.on_all(lambda: check_can_build(Target.of_this_machine()))  # before hours of tokenizing
        # A GPU's first use takes a while, which can pass while the data is read. A failure comes again at the next.
        stack.enter_context(ThreadPoolExecutor(1)).submit(lambda: torch.empty(1, device=world.device))
        world.on_main(lambda: stack.enter_context(folder.claimed()))
        own = world.on_all(
            lambda: make_plan(config, folder, world.size, display.say) if world.is_main else None, patient=True
        )
        plan = world.gather(own.plan if own else None)[0]
        assert plan is not None
        if plan.finished:
            display.say(f"The run is finished, at step {plan.first_step}. Its model is in {folder.model}")
        else:
            planned = world.on_all(lambda: _with_model(own or _follow(plan, folder), folder), patient=True)
            with _in_plain_words(plan.config):  # which has the micro-batch that the task chose
                _carry_out(planned, folder, world, stop, display, callback)
        metric = f"valid_{(own and own.data.metric) or 'loss'}"
        return world.on_main(lambda: Result(folder.path, folder.model, kept_metrics(folder), metric))


def _follow(plan: RunPlan, folder: RunFolder) -> Planned:
    """Opens what the first process has written, so that the others neither tokenize nor need the Hugging Face hub."""
    config = plan.config.updated({"data.tokenizer": str(folder.template)})
    return Planned(plan, setup.reopen(config, folder, plan.notes.fingerprints, lambda _: None))


def _with_model(planned: Planned, folder: RunFolder) -> Planned:
    """The first process's weights reach the others when the Engine starts."""
    plan, data, model = planned
    extension()  # Each machine may have to build it.
    adapters = lora.lora_of(plan.notes)
    if model is None:
        with origin.seeded(plan.config.engine.seed):
            model = setup.empty_model(data, folder)
            if adapters:
                lora.reopen(model, adapters, folder.template)
    if adapters:
        lora.round_frozen(model, plan.config.engine.precision)
    return Planned(plan, data, model.train())


def _carry_out(
    planned: Planned, folder: RunFolder, world: World, stop: StopRequests, display: Display, callback: Callback | None
) -> None:
    plan, data, model = planned
    config = plan.config
    assert model is not None
    trainer = Engine(model, with_total_steps(config.engine, config.total_steps), shards_weights=True)
    trainer.owns_weights = True
    if plan.first_step:
        trainer.load_checkpoint(folder.checkpoint(plan.first_step))
        display.say(f"Resuming from step {plan.first_step}")
    world.on_main(lambda: _write_config(config, folder))
    for line in (
        f"{_describe_run(config, trainer)}: {data.describe_length()}",
        *data.opening_lines(),
        *_advice(config, world),
    ):
        display.say(line)

    with stop.listening():
        loop = Loop(plan, data, trainer, folder, stop, display, callback)
        keys = loop.validation.kept_keys
        loop.run(lambda state: export.finish(folder, plan.notes.with_tuned(keys()), state, trainer.steps))
    if world.is_main:
        alone = Predictor(data.task, model, World(world.device), trainer.evaluating)
        for line in (*data.closing_lines(alone), *loop.validation.report()):
            display.say(line)
    adapter = f", and its adapter in {folder.adapter}" if config.model.lora else ""
    display.say(f"Finished. The model is in {folder.model}{adapter}")


def on_this_device(config: C, world: World) -> C:
    """Puts what `auto` and null mean here in their places."""
    engine, asked = config.engine, config.train.cuda_graph
    can_capture = world.device.type == "cuda"
    if asked is True and not can_capture:
        raise UserError("train.cuda_graph is true, but CUDA graphs need a GPU; use auto")
    return config.updated(
        {
            "engine.device": world.device.type if engine.device == "auto" else engine.device,
            "engine.precision": resolved(engine.precision, world.device),
            "train.cuda_graph": can_capture and bool(asked),
            **{f"engine.{option}": bool(getattr(engine, option)) for option in LAYER_OPTIONS},
        }
    )


def _write_config(config: RunConfig, folder: RunFolder) -> None:
    with replacing(folder.config) as draft:
        draft.write_text(dump_config(config), encoding="utf-8")


def _describe_run(config: RunConfig, trainer: Engine) -> str:
    size = trainer.world.size
    counts = [(parameter.numel(), parameter.requires_grad) for parameter in trainer.module.parameters()]
    total, trained = sum(count for count, _ in counts), sum(count for count, trains in counts if trains)
    amount = _in_words(total) if trained == total else f"{_in_words(trained)} of {_in_words(total)}"
    device = torch.cuda.get_device_name(trainer.device) if trainer.device.type == "cuda" else "the CPU"
    manner = f", in {size} processes" if size > 1 else ""
    manner += " that shard the optimizer" if size > 1 and trainer.is_sharded else ""
    manner += ", from CUDA graphs" if config.train.cuda_graph else ""
    return f"Training {amount} parameters in {trainer.precision} on {device}{manner}"


def _advice(config: RunConfig, world: World) -> Iterator[str]:
    rows, most = -(-config.train.batch_size // world.size), config.train.micro_batch_size
    if world.size > 1 and world.device.type == "cuda" and 2 * rows <= most:
        yield (
            f"Each GPU gets only {rows} of a step's rows, since train.batch_size counts those of all. "
            f"A run with train.batch_size={most * world.size} would make better use of them"
        )


def _in_words(count: int) -> str:
    return f"{count / 1e6:,.1f} million" if count >= 1e6 else f"{count:,}"


@contextmanager
def repeatable(config: RunConfig) -> Iterator[None]:
    """torch's attention kernels sum in a fixed order only when asked."""
    settings: Any = torch.utils.deterministic
    mode, fills = torch.get_deterministic_debug_mode(), settings.fill_uninitialized_memory
    # As `use_deterministic_algorithms`, which takes seconds to import the compiler.
    torch.set_deterministic_debug_mode("default" if config.engine.stochastic_mode else "error")
    settings.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        settings.fill_uninitialized_memory = fills


@contextmanager
def _in_plain_words(config: RunConfig) -> Iterator[None]:
    """torch reports both a lack of memory and the death of another process as a RuntimeError."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        text = str(error)
        if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory|ALLOC_FAILED", text):
            raise OutOfMemory(
                f"out of memory. Lower train.micro_batch_size (now {config.train.micro_batch_size}), or set "
                "engine.gradient_checkpointing=true; the run then goes on from its last checkpoint. Failing those, "
                f"use a shorter data.seq_length or a smaller model. ({text.partition(' GPU ')[0][:200]})"
            ) from None
        if re.search("gloo.*(by peer|Broken pipe)|ncclRemoteError", text):
            raise UserError("another process has ended; the same command goes on from the last checkpoint") from None
        raise

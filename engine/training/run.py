"""A run, from a config to a model."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from engine.errors import UserError
from engine.native.build import check_can_build
from engine.native.target import Target
from engine.runtime.config import LAYER_OPTIONS
from engine.runtime.engine import Engine, initialize
from engine.runtime.world import World, join_world
from engine.training import export, origin
from engine.training.config import RunConfig
from engine.training.config_files import dump_config
from engine.training.display import Display
from engine.training.folder import RunFolder, replacing
from engine.training.loop import Loop
from engine.training.planning import Plan, Planned, make_plan
from engine.training.resume import with_total_steps
from engine.training.signals import StopRequests
from engine.training.task import Task


def run(kind: type[Task[Any]], config: RunConfig) -> None:
    """Starts the run, or goes on with it. Under torchrun every process calls it."""
    world = join_world(config.engine.device)
    config = _on_this_device(config, world)
    folder, display, stop = RunFolder(config.output), Display(quiet=not world.is_main), StopRequests(world)
    with ExitStack() as stack, _in_plain_words(config), _repeatable(config):
        world.on_all(lambda: check_can_build(Target.of_this_machine()))  # before hours of tokenizing
        world.on_main(lambda: stack.enter_context(folder.claimed()))
        own = world.on_all(lambda: make_plan(kind, config, folder, display.say) if world.is_main else None)
        plan = world.gather(own.plan if own else None)[0]
        assert plan is not None
        if plan.finished:
            display.say(f"The run is finished, at step {plan.first_step}. Its model is in {folder.model}")
        else:
            _carry_out(world.on_all(lambda: own or _follow(kind, plan, folder)), world, stop, display)


def _follow(kind: type[Task[Any]], plan: Plan, folder: RunFolder) -> Planned:
    """From what the first process has written, so that the others need neither the time nor the Hugging Face hub."""
    config = plan.config.updated({"data.tokenizer": str(folder.template)})
    return Planned(plan, kind.reopen(config, folder, plan.notes.fingerprints, lambda _: None))


def _carry_out(planned: Planned, world: World, stop: StopRequests, display: Display) -> None:
    plan, task, model = planned
    config, folder = plan.config, RunFolder(plan.config.output)
    with origin.seeded(config.engine.seed):
        model = model or task.new_model()  # The first process's weights reach the others when the Engine starts.
    trainer = initialize(model, with_total_steps(config.engine, config.total_steps))
    if plan.first_step:
        trainer.load_checkpoint(folder.checkpoint(plan.first_step))
        display.say(f"Resuming from step {plan.first_step}")
    world.on_main(lambda: _write_config(config, folder))
    for line in (f"{_describe_run(config, trainer)}: {task.describe_length()}", *task.opening_lines()):
        display.say(line)

    with stop.listening():
        Loop(plan, task, trainer, stop, display).run()
        world.on_main(lambda: export.write_model(type(task), folder, model.state_dict(), trainer.steps, folder.model))
    if world.is_main:
        with trainer.evaluating():
            for line in task.closing_lines(model):
                display.say(line)
    display.say(f"Finished. The model is in {folder.model}")


def _on_this_device(config: RunConfig, world: World) -> RunConfig:
    """Puts what `auto` and null mean here in their places."""
    engine, asked = config.engine, config.train.cuda_graph
    on_gpu = world.device.type == "cuda"
    can_capture = on_gpu and not world.distributed
    if asked is True and not can_capture:
        raise UserError("train.cuda_graph is true, but CUDA graphs need a GPU and a run without torchrun; use auto")
    return config.updated(
        {
            "engine.device": world.device.type if engine.device == "auto" else engine.device,
            "engine.precision": ("bf16" if on_gpu else "fp32") if engine.precision == "auto" else engine.precision,
            "train.cuda_graph": can_capture and bool(asked),
            **{f"engine.{option}": bool(getattr(engine, option)) for option in LAYER_OPTIONS},
        }
    )


def _write_config(config: RunConfig, folder: RunFolder) -> None:
    with replacing(folder.config) as draft:
        draft.write_text(dump_config(config), encoding="utf-8")


def _describe_run(config: RunConfig, trainer: Engine) -> str:
    size = trainer.world.size
    millions = sum(parameter.numel() for parameter in trainer.module.parameters()) / 1e6
    device = torch.cuda.get_device_name(trainer.device) if trainer.device.type == "cuda" else "the CPU"
    manner = f", in {size} processes" if size > 1 else ", from CUDA graphs" if config.train.cuda_graph else ""
    return f"Training {millions:,.1f} million parameters in {trainer.precision} on {device}{manner}"


@contextmanager
def _repeatable(config: RunConfig) -> Iterator[None]:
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
            raise UserError(
                f"out of memory. Lower train.micro_batch_size (now {config.train.micro_batch_size}), or set "
                "engine.gradient_checkpointing=true; the run then goes on from its last checkpoint. Failing those, "
                f"use a shorter data.seq_length or a smaller model. ({text.partition(' GPU ')[0][:200]})"
            ) from None
        if re.search("gloo.*(by peer|Broken pipe)", text):
            raise UserError("another process has ended; the same command goes on from the last checkpoint") from None
        raise

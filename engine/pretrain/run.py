"""`bert-engine pretrain`, from a config to a model."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from engine.data.batches import validation_batches
from engine.data.corpus import Corpus, prepare_corpus
from engine.errors import UserError
from engine.models.bert import Bert
from engine.native.build import check_can_build
from engine.native.target import Target
from engine.pretrain import export, origin
from engine.pretrain.config import RunConfig
from engine.pretrain.config_files import dump_config
from engine.pretrain.display import Display
from engine.pretrain.fill_mask import describe_guesses
from engine.pretrain.folder import RunFolder, replacing
from engine.pretrain.loop import Loop
from engine.pretrain.planning import Plan, make_plan, training_batches
from engine.pretrain.resume import with_total_steps
from engine.pretrain.signals import StopRequests
from engine.runtime.config import LAYER_OPTIONS
from engine.runtime.engine import Engine, initialize
from engine.runtime.world import World, join_world


def pretrain(config: RunConfig) -> None:
    """Starts the run, or goes on with it. Under torchrun every process calls it."""
    world = join_world(config.engine.device)
    config = _on_this_device(config, world)
    folder, display, stop = RunFolder(config.output), Display(quiet=not world.is_main), StopRequests(world)
    with ExitStack() as stack, _in_plain_words(config), _repeatable(config):
        world.on_all(lambda: check_can_build(Target.of_this_machine()))  # before hours of tokenizing
        world.on_main(lambda: stack.enter_context(folder.claimed()))
        planned = world.on_all(lambda: make_plan(config, folder, display.say) if world.is_main else None)
        plan, model = planned or (None, None)
        plan = world.gather(plan)[0]
        assert plan is not None
        if plan.finished:
            display.say(f"The run is finished, at step {plan.first_step}. Its model is in {folder.model}")
        else:
            # The first process's weights reach the others when the Engine starts.
            _carry_out(plan, model or origin.new_model(plan.model, config.engine.seed), world, stop, display)


def _carry_out(plan: Plan, model: Bert, world: World, stop: StopRequests, display: Display) -> None:
    config, folder = plan.config, RunFolder(plan.config.output)
    corpus = world.on_all(lambda: _open_corpus(plan, folder))
    train = training_batches(config, corpus)
    valid = validation_batches(corpus.valid, corpus.tokenizer, config.data, next_sentence=config.model.next_sentence)
    trainer = initialize(model, with_total_steps(config.engine, config.total_steps))
    if plan.first_step:
        trainer.load_checkpoint(folder.checkpoint(plan.first_step))
        display.say(f"Resuming from step {plan.first_step}")
    world.on_main(lambda: _write_config(config, folder))
    display.say(_describe_run(config, trainer, train.rows_per_epoch))
    display.say(f"Guessing by word frequency alone has a validation loss of {corpus.frequency_loss():.4f}")

    with stop.listening():
        Loop(plan, trainer, stop, display).run(train, valid)
        world.on_main(lambda: export.write_model(folder, model.state_dict(), trainer.steps, folder.model))
    if world.is_main:
        with trainer.evaluating():
            for line in describe_guesses(model, corpus.tokenizer, valid):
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


def _open_corpus(plan: Plan, folder: RunFolder) -> Corpus:
    """From what the first process has written, so that the others need neither the time nor the Hugging Face hub."""
    data = plan.config.data.model_copy(update={"tokenizer": str(folder.template)})
    return prepare_corpus(data, folder.path, resuming=plan.notes.fingerprints)


def _write_config(config: RunConfig, folder: RunFolder) -> None:
    with replacing(folder.config) as draft:
        draft.write_text(dump_config(config), encoding="utf-8")


def _describe_run(config: RunConfig, trainer: Engine, rows_per_epoch: int) -> str:
    size, steps, rows = trainer.world.size, config.total_steps, config.train.batch_size
    millions = sum(parameter.numel() for parameter in trainer.module.parameters()) / 1e6
    device = torch.cuda.get_device_name(trainer.device) if trainer.device.type == "cuda" else "the CPU"
    manner = f", in {size} processes" if size > 1 else ", from CUDA graphs" if config.train.cuda_graph else ""
    return (
        f"Training {millions:,.1f} million parameters in {trainer.precision} on {device}{manner}: "
        f"{steps:,} steps of {rows:,} x {config.data.seq_length} tokens, {steps * rows / rows_per_epoch:,.2f} epochs"
    )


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

"""Fine-tunes a classifier of transformers', on random weights, with and without `replace_layers`.

python -m benchmarks.finetune [--only ROW ...]
"""

import argparse
import copy
import itertools
import statistics
import tempfile
import time
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import bert_engine
from benchmarks.timing import Step, compare, default_device, hardware, print_header, print_row

BATCH, SHORTEST, LONGEST = 32, 16, 128
STEP_BATCHES, LONG = 4, 2048
ROWS = ["step", "modernbert", "lora", "modernbert-lora", "long", "trainer"]
WARM_UP_STEPS = 20  # transformers' attention makes a plan for each new length


def texts(count: int) -> list[Tensor]:
    return [torch.randint(1000, 30000, (int(length),)) for length in torch.randint(SHORTEST, LONGEST + 1, (count,))]


def collate(examples: list[Tensor]) -> dict[str, Tensor]:
    ids = pad_sequence(examples, batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids[:, 0] % 2}


def both_models(device: torch.device, family: str, layers: int | None, lora: bool = False) -> dict[str, nn.Module]:
    """At base size."""
    config = getattr(transformers, f"{family}Config")(**({"num_hidden_layers": layers} if layers else {}))
    with device:
        unchanged = getattr(transformers, f"{family}ForSequenceClassification")(config)
    if lora:
        import peft

        targets = ["query", "value"] if family == "Bert" else "all-linear"
        settings = peft.LoraConfig(r=16, lora_alpha=32, target_modules=targets, task_type="SEQ_CLS")
        unchanged = peft.get_peft_model(unchanged, settings)
    return {"unchanged": unchanged, "swapped": bert_engine.replace_layers(copy.deepcopy(unchanged))}


def training_step(model: nn.Module, batches: list[dict[str, Tensor]], device: torch.device) -> Step:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-5, fused=True)
    upcoming = itertools.cycle(batches)

    def step() -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = model(**next(upcoming)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def step_ms(models: dict[str, nn.Module], device: torch.device) -> dict[str, float]:
    batches = [{name: tensor.to(device) for name, tensor in collate(texts(BATCH)).items()} for _ in range(STEP_BATCHES)]
    steps = {name: training_step(model, batches, device) for name, model in models.items()}
    if device.type == "cuda":  # the libraries make a plan for each new shape
        for step, _ in itertools.product(steps.values(), batches):
            step()
    return compare(steps, device, seconds=1)


def long_ms(models: dict[str, nn.Module], device: torch.device, rounds: int) -> dict[str, float]:
    batch = {name: tensor.to(device) for name, tensor in collate([torch.randint(1000, 30000, (LONG,))]).items()}

    def both_ways(model: nn.Module) -> Step:
        def step() -> None:
            model(**batch).loss.backward()
            model.zero_grad()

        return step

    return compare({name: both_ways(model) for name, model in models.items()}, device, rounds=rounds)


def trainer_ms(model: nn.Module, data: list[Tensor], precision: str) -> float:
    """The median milliseconds from one step of `Trainer.train()` to the next. It waits for the GPU in each."""
    from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

    ends: list[float] = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=BATCH,
            num_train_epochs=1,
            fp16=precision == "fp16",
            bf16=precision == "bf16",
            save_strategy="no",
            remove_unused_columns=False,
            disable_tqdm=True,
        )
        trainer = Trainer(copy.deepcopy(model), arguments, collate, data, callbacks=[Clock()])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return 1000 * statistics.median(end - start for start, end in itertools.pairwise(ends[WARM_UP_STEPS:]))


def report(name: str, ms: dict[str, float]) -> None:
    print_row([name, f"{ms['unchanged']:.1f}", f"{ms['swapped']:.1f}", f"{ms['unchanged'] / ms['swapped']:.2f}x"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--layers", type=int, help="in place of the base models' 12 and 22")
    parser.add_argument("--rounds", type=int, default=3, help="timed turns of the long text")
    parser.add_argument("--steps", type=int, default=25, help="timed steps of each Trainer run")
    options, device = parser.parse_args(), default_device()
    torch.manual_seed(0)
    on_gpu = device.type == "cuda"
    print(f"{hardware(device)}, transformers {transformers.__version__}")
    print(f"A step: {BATCH} texts of {SHORTEST} to {LONGEST} tokens, {'bf16 autocast' if on_gpu else 'fp32'}, AdamW\n")
    print_header(["", "Unchanged, ms", "Swapped, ms", "Speed-up"])
    for row, name, family, lora in [
        ("step", "BERT, a step", "Bert", False),
        ("modernbert", "ModernBERT, a step", "ModernBert", False),
        ("lora", "BERT, LoRA of rank 16 on Q and V, a step", "Bert", True),
        ("modernbert-lora", "ModernBERT, LoRA of rank 16 on all matrices, a step", "ModernBert", True),
    ]:
        if row in options.only:
            report(name, step_ms(both_models(device, family, options.layers, lora), device))
    if "long" in options.only:
        ms = long_ms(both_models(device, "ModernBert", options.layers), device, options.rounds)
        report(f"ModernBERT, 1 x {LONG} in fp32, forward + backward", ms)
    if "trainer" in options.only:
        models, data = both_models(device, "Bert", options.layers), texts(BATCH * (WARM_UP_STEPS + options.steps + 1))
        for precision in ["fp32", "fp16", "bf16"] if on_gpu else ["fp32"]:
            ms = {name: trainer_ms(model, data, precision) for name, model in models.items()}
            report(f"BERT, `Trainer.train()`, {precision}", ms)


if __name__ == "__main__":
    main()

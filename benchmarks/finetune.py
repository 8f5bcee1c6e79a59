"""Fine-tunes BertForSequenceClassification with and without `replace_layers`: one bare step, and Trainer.train().

python -m benchmarks.finetune
"""

import argparse
import copy
import itertools
import statistics
import tempfile
import time
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import BertConfig, BertForSequenceClassification

import engine
from benchmarks.timing import Step, compare, default_device, hardware, print_header, print_row

BATCH, SHORTEST, LONGEST = 32, 16, 128
WARM_UP_STEPS = 20  # transformers' attention makes a plan for each new length


def texts(count: int) -> list[Tensor]:
    return [torch.randint(1000, 30000, (int(length),)) for length in torch.randint(SHORTEST, LONGEST + 1, (count,))]


def collate(examples: list[Tensor]) -> dict[str, Tensor]:
    ids = pad_sequence(examples, batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids[:, 0] % 2}


def both_models(device: torch.device, layers: int) -> dict[str, nn.Module]:
    with device:
        unchanged = BertForSequenceClassification(BertConfig(num_hidden_layers=layers))
    return {"unchanged": unchanged, "swapped": engine.replace_layers(copy.deepcopy(unchanged))}


def training_step(model: nn.Module, batches: list[dict[str, Tensor]], device: torch.device) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)
    upcoming = itertools.cycle(batches)

    def step() -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = model(**next(upcoming)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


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
    parser.add_argument("--only", choices=["step", "trainer"])
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--steps", type=int, default=25, help="timed steps of each Trainer run")
    options, device = parser.parse_args(), default_device()
    torch.manual_seed(0)
    models, data = both_models(device, options.layers), texts(BATCH * (WARM_UP_STEPS + options.steps + 1))
    on_gpu = device.type == "cuda"
    print(f"{hardware(device)}; {BATCH} texts of {SHORTEST} to {LONGEST} tokens, padded to the longest\n")
    print_header(["", "Unchanged, ms", "Swapped, ms", "Speed-up"])
    if options.only != "trainer":
        batches = [collate(data[start : start + BATCH]) for start in range(0, len(data), BATCH)]
        batches = [{name: tensor.to(device) for name, tensor in batch.items()} for batch in batches]
        steps = {name: training_step(model, batches, device) for name, model in models.items()}
        if on_gpu:  # the libraries make a plan for each new shape
            for step, _ in itertools.product(steps.values(), batches):
                step()
        report(f"Step, {'bf16 autocast' if on_gpu else 'fp32'}, fused AdamW", compare(steps, device, seconds=1))
    if options.only != "step":
        for precision in ["fp32", "fp16", "bf16"] if on_gpu else ["fp32"]:
            ms = {name: trainer_ms(model, data, precision) for name, model in models.items()}
            report(f"`Trainer.train()`, {precision}", ms)


if __name__ == "__main__":
    main()

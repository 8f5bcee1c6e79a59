"""Fine-tuning as it is usually done, with transformers' Trainer.

As a command it is Trainer's whole job on a file of classes, for other benchmarks to time:

python -m benchmarks.tasks_peers MODEL TRAIN.csv OUTPUT
"""

import csv
import itertools
import random
import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

Rows = Sequence[Sequence[str]]
Sentences = Sequence[tuple[Sequence[str], Sequence[str]]]


class Recipe(NamedTuple):
    lr: float = 1e-4
    epochs: int = 3
    batch_size: int = 32
    seed: int = 0
    steps: int = -1  # in place of the epochs
    repeats: bool = False  # the batches of the first third of the steps, three times
    head_factor: float = 1  # on the rate of the last layer


class Trained(NamedTuple):
    trainer: Any
    step_seconds: float  # the median, after the first third


def read_csv(path: Path) -> list[list[str]]:
    """A text and its label, without the header."""
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))[1:]


def median_step(ends: Sequence[float]) -> float:
    """Attention makes a plan for each new length, which slows the first steps."""
    return statistics.median(end - start for start, end in itertools.pairwise(ends[len(ends) // 3 :]))


def _train(model: Any, data: list[Any], collator: Any, recipe: Recipe, output: Path, clock: Any) -> Trained:
    ends: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(clock())  # Trainer waits for the GPU in each step.

    steps = recipe.steps if recipe.steps > 0 else recipe.epochs * -(-len(data) // recipe.batch_size)
    if recipe.repeats:
        data = random.Random(recipe.seed).sample(data, steps // 3 * recipe.batch_size) * 3
    arguments = transformers.TrainingArguments(
        str(output),
        per_device_train_batch_size=recipe.batch_size,
        per_device_eval_batch_size=256,
        max_steps=steps,
        learning_rate=recipe.lr,
        warmup_steps=round(0.1 * steps),
        weight_decay=0.01,
        bf16=torch.cuda.is_available(),
        seed=recipe.seed,
        train_sampling_strategy="sequential" if recipe.repeats else "random",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=torch.cuda.is_available(),
    )
    trainer = transformers.Trainer(model, arguments, collator, data, callbacks=[Clock()])
    trainer.remove_callback(transformers.PrinterCallback)
    if recipe.head_factor != 1:
        optimizer, head = trainer.create_optimizer(), set(model.classifier.parameters())
        for group in list(optimizer.param_groups):
            own, group["params"] = head.intersection(group["params"]), [p for p in group["params"] if p not in head]
            optimizer.add_param_group({**group, "params": list(own), "lr": recipe.lr * recipe.head_factor})
    trainer.train()
    return Trained(trainer, median_step(ends))


def encode_texts(tokenizer: Any, rows: Rows, labels: Sequence[str]) -> list[Mapping[str, Any]]:
    ids = tokenizer([text for text, _ in rows], truncation=True, max_length=512)["input_ids"]
    return [{"input_ids": own, "labels": labels.index(label)} for own, (_, label) in zip(ids, rows, strict=True)]


def classify(
    model: Path | str, rows: Rows, recipe: Recipe, output: Path, rank: int = 0, clock: Any = time.perf_counter
) -> Trained:
    """With a `rank`, under PEFT's LoRA on every matrix of the layers."""
    transformers.set_seed(recipe.seed)
    tokenizer, labels = transformers.AutoTokenizer.from_pretrained(model), sorted({label for _, label in rows})
    network = transformers.AutoModelForSequenceClassification.from_pretrained(
        model, id2label=dict(enumerate(labels)), dtype=torch.float32
    )
    if rank:
        import peft

        settings = peft.LoraConfig(task_type="SEQ_CLS", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        network = peft.get_peft_model(network, settings)
    collator = transformers.DataCollatorWithPadding(tokenizer)
    return _train(network, encode_texts(tokenizer, rows, labels), collator, recipe, output, clock)


def encode_words(tokenizer: Any, sentences: Sentences, tags: Sequence[str]) -> list[Mapping[str, Any]]:
    """Each word's tag is on its first token. `words` says which word that is."""
    encoded = tokenizer([list(words) for words, _ in sentences], is_split_into_words=True, truncation=True)
    examples: list[Mapping[str, Any]] = []
    for index, (_, own) in enumerate(sentences):
        words = [None if word == last else word for last, word in itertools.pairwise([None, *encoded.word_ids(index)])]
        labels = [-100 if word is None else tags.index(own[word]) for word in words]
        examples.append({"input_ids": encoded["input_ids"][index], "labels": labels, "words": words})
    return examples


def tag(model: Path | str, sentences: Sentences, recipe: Recipe, output: Path) -> Trained:
    transformers.set_seed(recipe.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tags = sorted({tag for _, own in sentences for tag in own})
    network = transformers.AutoModelForTokenClassification.from_pretrained(
        model, id2label=dict(enumerate(tags)), dtype=torch.float32
    )
    collator = transformers.DataCollatorForTokenClassification(tokenizer)
    return _train(network, encode_words(tokenizer, sentences, tags), collator, recipe, output, time.perf_counter)


def main() -> None:
    model, train, output = map(Path, sys.argv[1:])
    classify(model, read_csv(train), Recipe(), output).trainer.save_model()


if __name__ == "__main__":
    main()

"""Learning curves of a 4-layer BERT: in bf16, in fp16, and without dropout beside transformers' BertForMaskedLM.

    python -m benchmarks.parity data.train=TEXT data.valid=TEXT data.tokenizer=google-bert/bert-base-uncased

Each run keeps its results under --output, and is not repeated.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor

from bert_engine.config.run import RunConfig
from bert_engine.data.batches import Batches, PackedBatch, validation_batches
from bert_engine.data.batches.feeding import made_ahead, micro_batches
from bert_engine.data.corpus import prepare_corpus
from bert_engine.models.heads.masked_lm import Bert
from bert_engine.models.huggingface import hf_config
from bert_engine.models.huggingface.hf_weights import as_hugging_face
from bert_engine.tasks import load_config
from bert_engine.training import origin
from bert_engine.training.checkpoints.resume import with_total_steps
from bert_engine.training.run import run

SMALL_BERT = [
    *("model.hidden_size=256", "model.heads=4", "model.num_hidden_layers=4", "model.max_position_embeddings=128"),
    *("data.seq_length=128", "train.batch_size=128", "train.micro_batch_size=128", "engine.optimizer.lr=1e-3"),
    *("train.steps=2100", "train.log_every=100", "train.valid_every=100", "train.checkpoint_every=2100"),
]
NO_DROPOUT = ["engine.precision=bf16", "model.attn_dropout_ratio=0", "model.hidden_dropout_ratio=0"]
RUNS = {
    "bf16": ("bert-engine, bf16", ["engine.precision=bf16"]),
    "fp16": ("bert-engine, fp16", ["engine.precision=fp16"]),
    "no-dropout": ("bert-engine, bf16, no dropout", NO_DROPOUT),
    "transformers": ("BertForMaskedLM, bf16 autocast, no dropout", NO_DROPOUT),
}


def as_transformers(ours: Bert) -> Any:
    from transformers import BertConfig, BertForMaskedLM

    theirs = BertForMaskedLM(BertConfig.from_dict(hf_config.to_json(ours.config, {})))
    report = theirs.load_state_dict(as_hugging_face(ours.state_dict(), ours.config), strict=False)
    assert not report.unexpected_keys and all(".decoder." in key for key in report.missing_keys), report
    return theirs


def summed_loss(model: Any, batch: PackedBatch) -> Tensor:
    """A mask keeps the pieces of a row apart. The head skips the tokens without a label, which saves only time."""
    batch, rows = batch.to(model.device), (-1, batch.shape.longest)
    piece = (batch["position_ids"] == 0).cumsum(0).view(rows)
    with torch.autocast(model.device.type, torch.bfloat16):
        states = model.bert(
            batch["input_ids"].view(rows),
            attention_mask=piece[:, None, :, None] == piece[:, None, None, :],
            position_ids=batch["position_ids"].view(rows),
        ).last_hidden_state
        logits = model.cls(states.flatten(0, 1)[batch["masked_positions"]])
    return F.cross_entropy(logits.float(), batch["labels"], reduction="sum")


@torch.no_grad()
def validation_loss(model: Any, valid: Batches, rows: int) -> float:
    batches = [valid.batch(0, part) for part in micro_batches(valid.batch_size, rows, rank=0, size=1)]
    return float(sum(summed_loss(model, batch) for batch in batches)) / sum(batch.labelled() for batch in batches)


def pretrain_in_transformers(config: RunConfig) -> None:
    """From the weights and on the batches that `pretrain` takes, with torch's AdamW."""
    corpus = prepare_corpus(config.data, config.output)
    valid = validation_batches(corpus.valid, corpus.tokenizer, config.data)
    train = Batches(
        corpus.train, corpus.tokenizer, config.data, batch_size=config.train.batch_size, seed=config.engine.seed
    )
    with origin.seeded(config.engine.seed):
        model = as_transformers(Bert(origin.from_scratch(config, corpus.tokenizer)))
    model.to("cuda" if torch.cuda.is_available() else "cpu").train()
    settings, schedule = config.engine.optimizer, with_total_steps(config.engine, config.total_steps)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": settings.weight_decay},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=settings.betas, eps=settings.eps, fused=True)

    records = []
    requests = ((step, range(config.train.batch_size)) for step in range(config.total_steps))
    with made_ahead(train.batch, requests, model.device) as batches:
        for step, batch in enumerate(batches, start=1):
            (summed_loss(model, batch) / batch.labelled()).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), config.engine.gradient_clipping or torch.inf)
            for group in optimizer.param_groups:
                group["lr"] = schedule.rate(step - 1)
            optimizer.step()
            optimizer.zero_grad()
            if step % int(config.train.valid_every) == 0 or step == config.total_steps:
                records.append({"step": step, "valid_loss": validation_loss(model, valid, config.train.batch_size)})
                print(records[-1], flush=True)
    config.output.mkdir(parents=True, exist_ok=True)
    (config.output / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def read_curve(folder: Path) -> dict[int, float]:
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return {record["step"]: record["valid_loss"] for record in records if "valid_loss" in record}


def report(output: Path, names: list[str]) -> None:
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for name in names:
        label, curve = RUNS[name][0], read_curve(output / name)
        axes.plot(list(curve), list(curve.values()), "--" if name == "transformers" else "-", label=label)
        print(f"{label:45} validation loss {curve[max(curve)]:.3f}")
    axes.set(xlabel="step", ylabel="validation loss (nats)")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(output / "parity.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="+", metavar="KEY=VALUE")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--output", type=Path, default=Path("runs/parity"))
    options = parser.parse_args()
    for name in options.runs:
        places = [f"output={options.output / name}", f"data.cache={options.output / 'cache'}"]
        config = load_config("bert-base", [*SMALL_BERT, *RUNS[name][1], *places, *options.overrides])
        if name != "transformers":
            run(config)
        elif not (config.output / "metrics.jsonl").exists():
            pretrain_in_transformers(config)
    report(options.output, options.runs)


if __name__ == "__main__":
    main()

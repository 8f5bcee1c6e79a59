"""Search as it is done with sentence-transformers: its trainers, its miner and its evaluator."""

import json
import random
import statistics
import time
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
from sentence_transformers import (
    CrossEncoder,
    CrossEncoderTrainer,
    CrossEncoderTrainingArguments,
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
    util,
)
from sentence_transformers.cross_encoder import losses as reranker_losses
from sentence_transformers.sentence_transformer import losses
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator
from torch.utils.data import BatchSampler

Rows = Sequence[Mapping[str, Any]]
_FP32 = {"dtype": torch.float32}  # A source that is stored in fp16 would otherwise train in it, and diverge.


def read_lines(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8") as file:
        return list(map(json.loads, file))


def load_embedder(name: Path | str) -> Any:
    dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
    return SentenceTransformer(str(name), model_kwargs={"dtype": dtype})


def read_corpus(folder: Path, split: str) -> tuple[dict[str, str], dict[str, str], dict[str, set[str]]]:
    """Returns the queries, the documents and the relevant ids."""
    relevant: dict[str, set[str]] = {}
    for query, document, _ in map(str.split, (folder / f"qrels/{split}.tsv").read_text().splitlines()[1:]):
        relevant.setdefault(query, set()).add(document)
    queries = {row["_id"]: row["text"] for row in read_lines(folder / "queries.jsonl") if row["_id"] in relevant}
    documents = {row["_id"]: f"{row['title']} {row['text']}".strip() for row in read_lines(folder / "corpus.jsonl")}
    return queries, documents, relevant


def evaluate(model: Any, folder: Path, batch_size: int) -> float:
    """Returns nDCG@10. It computes only the metrics that we do, as far as it lets one choose."""
    least: Any = {"accuracy_at_k": [1], "precision_recall_at_k": [100], "map_at_k": [1], "write_csv": False}
    data: tuple[Any, Any, Any] = read_corpus(folder, "test")
    evaluator = InformationRetrievalEvaluator(*data, batch_size=batch_size, **least)
    return evaluator(model)["cosine_ndcg@10"]


def mine(model: Any, folder: Path, batch_size: int, output: Path) -> None:
    queries, documents, relevant = read_corpus(folder, "train")
    pairs = [{"query": queries[query], "positive": documents[one]} for query in queries for one in relevant[query]]
    settings: Any = {"num_negatives": 5, "range_max": 100, "relative_margin": 0.05, "output_format": "n-tuple"}
    util.mine_hard_negatives(
        datasets.Dataset.from_list(pairs),
        model,
        corpus=list(documents.values()),
        batch_size=batch_size,
        verbose=False,
        **settings,
    ).to_json(output)


def _train(model: Any, rows: Rows, loss: Any, output: Path, **settings: Any) -> float:
    """Returns the median seconds of a step, after the first third."""
    ends: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())  # Trainer waits for the GPU in each step.

    reranks, on_gpu = isinstance(model, CrossEncoder), torch.cuda.is_available()
    usual = {"warmup_steps": 0.1, "weight_decay": 0.01, "bf16": on_gpu, "dataloader_pin_memory": on_gpu}
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
    kind: Any = CrossEncoderTrainingArguments if reranks else SentenceTransformerTrainingArguments
    trainer = (CrossEncoderTrainer if reranks else SentenceTransformerTrainer)(
        model=model,
        args=kind(str(output), **usual, **quiet, **settings),
        train_dataset=datasets.Dataset.from_list(list(rows)),
        loss=loss,
        callbacks=[Clock()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return statistics.median(end - start for start, end in pairwise(ends[len(ends) // 3 :]))


def reranker_step(name: Path | str, pairs: Rows, batch_size: int, steps: int, output: Path) -> float:
    model = CrossEncoder(str(name), num_labels=1, model_kwargs=dict(_FP32))
    loss = reranker_losses.BinaryCrossEntropyLoss(model)
    return _train(model, pairs, loss, output, per_device_train_batch_size=batch_size, max_steps=steps)


def embedder_step(
    name: Path | str, pairs: Sequence[Sequence[str]], batch_size: int, steps: int, output: Path, rank: int = 0
) -> float:
    """The batches of the first third of the steps come three times. With a `rank`, under PEFT's LoRA."""
    model = SentenceTransformer(str(name), model_kwargs=dict(_FP32))
    if rank:
        import peft

        model.add_adapter(peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"))
    sample = random.Random(0).sample(pairs, steps // 3 * batch_size)
    rows = [{"anchor": anchor, "positive": positive} for anchor, positive in sample] * 3

    def in_order(dataset: Any, **_: Any) -> Any:
        return BatchSampler(range(len(dataset)), batch_size, drop_last=False)

    settings = {"per_device_train_batch_size": batch_size, "max_steps": steps, "batch_sampler": in_order}
    return _train(model, rows, losses.MultipleNegativesRankingLoss(model), output, **settings)


class _InBatchAndKl(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.in_batch = model, losses.MultipleNegativesRankingLoss(model)
        self.kl = losses.DistillKLDivLoss(model, lambda first, second: 20 * util.pairwise_cos_sim(first, second))

    def forward(self, features: Any, labels: torch.Tensor) -> torch.Tensor:
        embeddings = [self.model(column)["sentence_embedding"] for column in features]
        in_batch, kl = (loss.compute_loss_from_embeddings(embeddings, labels) for loss in (self.in_batch, self.kl))
        return in_batch + kl


def train_embedder(name: Path | str, rows: Rows, output: Path, **settings: Any) -> None:
    """Its columns must be equally many in every row, so rows with fewer negatives than the others are left out."""
    model = SentenceTransformer(str(name), model_kwargs=dict(_FP32))
    most, table = max(len(row["negatives"]) for row in rows), []
    for row in (row for row in rows if len(row["negatives"]) == most):
        negatives = {f"negative_{number}": text for number, text in enumerate(row["negatives"])}
        taught = {"label": row["scores"]} if "scores" in row else {}
        table.append({"query": row["query"], "positive": row["positive"], **negatives, **taught})
    loss = _InBatchAndKl(model) if "scores" in rows[0] else losses.MultipleNegativesRankingLoss(model)
    _train(model, table, loss, output, batch_sampler="no_duplicates", **settings)
    model.save(str(output), create_model_card=False)


def train_reranker(name: Path | str, rows: Rows, output: Path, **settings: Any) -> None:
    """ListNet takes the softmax of its labels, so the logarithms of our listwise target give that target."""
    model, table = CrossEncoder(str(name), model_kwargs=dict(_FP32)), []
    for row in rows:
        target = torch.eye(1 + len(row["negatives"]))[0]
        target = (target + torch.tensor(row["scores"]).softmax(0)) / 2 if "scores" in row else target
        labels = target.log().clamp(min=-100).tolist()
        table.append({"query": row["query"], "docs": [row["positive"], *row["negatives"]], "labels": labels})
    _train(model, table, reranker_losses.ListNetLoss(model, mini_batch_size=-1), output, **settings)
    model.save(str(output), create_model_card=False)

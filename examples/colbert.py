"""Trains a ColBERT model on bert-engine's layers: a vector for each token, and a score from their best matches.

python examples/colbert.py mined.jsonl [--model NAME_OR_FOLDER] [--epochs N] [--output FOLDER]

The rows are those of `bert-engine mine`.
"""

import argparse
import json
import random
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from transformers import AutoModel, AutoTokenizer

import bert_engine

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("rows", type=Path)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--output", type=Path, default=Path("runs/colbert"))
options = parser.parse_args()

torch.manual_seed(0)
random.seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer, encoder = AutoTokenizer.from_pretrained(options.model), AutoModel.from_pretrained(options.model).to(device)
bert_engine.replace_layers(encoder)  # the only line that differs from a plain transformers script
projection = torch.nn.Linear(encoder.config.hidden_size, 128, bias=False, device=device)
optimizer = torch.optim.AdamW([*encoder.parameters(), *projection.parameters()], lr=5e-5)


def embed(texts: list[str], length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns a unit vector for each token, and which tokens are no padding."""
    tokens = tokenizer(texts, padding=True, truncation=True, max_length=length, return_tensors="pt").to(device)
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        vectors = projection(encoder(**tokens).last_hidden_state)
    return F.normalize(vectors.float(), dim=2), tokens["attention_mask"].bool()


def scores_of(rows: list[dict]) -> torch.Tensor:
    """Returns each query's score for the positives of all rows, and then for one negative of each."""
    texts = [row["positive"] for row in rows] + [text for row in rows for text in row["negatives"][:1]]
    (queries, asked), (documents, real) = embed([row["query"] for row in rows], 32), embed(texts, 256)
    best = torch.einsum("qtw,dsw->qdts", queries, documents).masked_fill(~real[:, None], -1).amax(3)
    return (best * asked[:, None]).sum(2)


rows = [json.loads(line) for line in options.rows.read_text(encoding="utf-8").splitlines()]
rows = list({row["query"]: row for row in rows}.values())  # A second positive would count as a negative.
losses = []
encoder.train()
for epoch in range(1, options.epochs + 1):
    random.shuffle(rows)
    batches, total = [rows[start : start + 32] for start in range(0, len(rows), 32)], 0.0
    for batch in batches:
        loss = F.cross_entropy(scores_of(batch), torch.arange(len(batch), device=device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total += loss.item()
    losses.append(total / len(batches))
    print(f"epoch {epoch}: loss {losses[-1]:.4f}")

encoder.save_pretrained(options.output)  # a plain Hugging Face folder, which needs no bert-engine
tokenizer.save_pretrained(options.output)
save_file(projection.state_dict(), options.output / "projection.safetensors")

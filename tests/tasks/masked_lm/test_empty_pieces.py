"""A batch has room for far more documents than it holds, which torch's attention must not pay for."""

import random

import pytest
import torch

from bert_engine.data.batches import validation_batches
from bert_engine.data.corpus import prepare_corpus
from bert_engine.tasks import load_config
from tests.training.runs import WORDS


@pytest.fixture
def mostly_long(tmp_path):
    """Documents of one word make the batch's room, and long ones fill its rows."""
    draw = random.Random(0)
    lengths = [1] * 2000 + [2000] * 20
    (tmp_path / "long.txt").write_text("\n\n".join(" ".join(draw.choices(WORDS, k=count)) for count in lengths))
    sizes = {"model.hidden_size": 256, "model.heads": 4, "model.max_position_embeddings": 512, "data.seq_length": 512}
    return {"data.train": tmp_path / "long.txt", **sizes}


def test_hiding_empty_pieces_keeps_all_the_others(new_run, mostly_long):
    run = new_run(**mostly_long)
    config = load_config(run.config, {key: str(value) for key, value in run.settings.items()}).data
    corpus = prepare_corpus(config, run.output)
    batch = validation_batches(corpus.train, corpus.tokenizer, config).batch(0, range(8))
    filled, shown = batch["cu_seqlens"].unique(), batch.with_few_empty_sequences()["cu_seqlens"]
    assert shown.unique().tolist() == filled.tolist()
    assert len(shown) < 2 * len(filled) < len(batch["cu_seqlens"]) / 5


@pytest.mark.gpu
def test_a_run_off_hopper_takes_little_more_memory(new_run, mostly_long, monkeypatch):
    def peak(name):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        new_run(name, **mostly_long, **{"engine.device": "cuda"}).finish()
        return torch.cuda.max_memory_allocated() - before

    on_hopper = peak("hopper")
    monkeypatch.setenv("BERT_ENGINE_HOPPER", "0")
    assert peak("portable") < on_hopper + 40 * 2**20  # All the pieces would take 170 MiB.

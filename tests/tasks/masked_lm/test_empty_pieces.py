"""A batch has room for far more documents than it holds, which attention must not pay for."""

import gc
import random

import pytest
import torch

from bert_engine.native import extension
from tests.training.runs import WORDS


@pytest.fixture
def mostly_long(tmp_path):
    """Documents of one word make the batch's room, and long ones fill its rows."""
    draw = random.Random(0)
    lengths = [1] * 2000 + [2000] * 20
    (tmp_path / "long.txt").write_text("\n\n".join(" ".join(draw.choices(WORDS, k=count)) for count in lengths))
    sizes = {"model.hidden_size": 256, "model.heads": 4, "model.max_position_embeddings": 512, "data.seq_length": 512}
    return {"data.train": tmp_path / "long.txt", **sizes}


@pytest.mark.gpu
def test_a_run_off_hopper_takes_little_more_memory(new_run, mostly_long, monkeypatch):
    def peak(name):
        gc.collect()  # What earlier runs left must neither be freed during this one, nor serve it.
        torch._C._cuda_clearCublasWorkspaces()
        extension().release_workspaces()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        new_run(name, **mostly_long, **{"engine.device": "cuda"}).finish()
        return torch.cuda.max_memory_allocated() - before

    on_hopper = peak("hopper")
    monkeypatch.setenv("BERT_ENGINE_HOPPER", "0")
    assert peak("portable") < on_hopper + 40 * 2**20  # FlashAttention-2 would take 170 MiB for the pieces.

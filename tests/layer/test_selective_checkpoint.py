"""Selective checkpointing replays the results of torch's calls, so it must see none from inside a fused op."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import bert_engine
from tests.layer.reference import assert_identical, make_layer, results_of

SAVED = {
    "all": lambda name: True,
    "products": lambda name: "mm" in name,
    "all but allocations": lambda name: "empty" not in name,
}
MODULES = {
    "layer": lambda device: make_layer(device, dropout=0.1),
    "op": lambda device: bert_engine.FusedDenseGeluDense(128, 40, 128).to(device),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("kind", MODULES)
def test_any_policy_gives_the_gradients_of_a_plain_call(device, kind, saved, monkeypatch, repeatable):
    monkeypatch.setenv("BERT_ENGINE_CPU_GEMM", "torch")
    module, x = MODULES[kind](device), torch.randn(2, 9, 128, device=device, requires_grad=True)

    def policy(context, op, *args, **kwargs):
        return CheckpointPolicy.PREFER_SAVE if SAVED[saved](str(op)) else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = partial(create_selective_checkpoint_contexts, policy)
    run = partial(checkpoint, module, use_reentrant=False, context_fn=contexts)
    assert_identical(results_of(module, x, run=run), results_of(module, x))

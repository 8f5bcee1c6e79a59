"""Replays a model from a CUDA graph for a few short texts, whose time is otherwise the host's for its launches."""

from typing import Any

import torch
from torch import Tensor

from bert_engine.layer.packing import trust
from bert_engine.runtime.graphs import Graphs

_SIZES = (32, 128, 512)  # in tokens; each has one graph
_SEQUENCES = 8  # of which at least one is filler


class Replayed:
    """Stands for the model, in one thread at a time. Its inputs lie at fixed addresses, filled up by one sequence."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self._model, self._graphs = model, Graphs(device, always_warm_up=True)
        self._sizes = sorted({min(size, model.config.max_length) for size in _SIZES} - {_SEQUENCES})
        self._ids, self._positions, self._types = torch.zeros(3, _SIZES[-1], dtype=torch.int64, device=device)
        self._starts = torch.zeros(_SEQUENCES + 1, dtype=torch.int32, device=device)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(
        self, input_ids: Tensor, position_ids: Tensor, token_type_ids: Tensor, cu_seqlens: Tensor, **rest: Any
    ) -> Any:
        tokens, sequences = len(input_ids), len(cu_seqlens) - 1
        size = next((size for size in self._sizes if 0 < tokens <= size), None)
        if size is None or sequences >= _SEQUENCES or rest.keys() != {"max_seqlen"}:
            inputs = {"position_ids": position_ids, "token_type_ids": token_type_ids, "cu_seqlens": cu_seqlens}
            return self._model(input_ids, **inputs, **rest)
        for fixed, given in ((self._ids, input_ids), (self._positions, position_ids), (self._types, token_type_ids)):
            fixed[:tokens] = given
        self._starts.fill_(size)[: sequences + 1] = cu_seqlens
        result = self._graphs.run(size, self._forward, [size])
        # It has a row for each token, or for each sequence.
        return result[: tokens if len(result) != _SEQUENCES else sequences].clone()

    def _forward(self, size: int) -> Tensor:
        return self._model(self._ids[:size], self._positions[:size], self._types[:size], trust(self._starts), size)

"""Checks of a tensor's values. On a GPU each is a wait, so it is made once for a tensor and not once a layer."""

from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from bert_engine.support.torch_private import version_of

Facts = TypeVar("Facts")


class CheckedOnce(Generic[Facts]):
    def __init__(self, examine: Callable[[Tensor], Facts], *, steers_results: bool) -> None:
        """A tensor made under `inference_mode` shows no edit, so facts that steer results are never kept for one."""
        self._examine, self._steers_results = examine, steers_results
        self._known = WeakIdKeyDictionary()

    def remember(self, tensor: Tensor, facts: Facts) -> None:
        self._known[tensor] = (version_of(tensor), facts)

    def facts(self, tensor: Tensor) -> Facts | None:
        """None while a CUDA graph is captured: waiting is impossible then, and each replay may bring other values."""
        if not tensor.is_cuda:
            return self._examine(tensor)
        if torch.cuda.is_current_stream_capturing():
            return None
        version, known = version_of(tensor), self._known.get(tensor)
        if known is not None and known[0] == version and (version is not None or not self._steers_results):
            return known[1]
        self.remember(tensor, facts := self._examine(tensor))
        return facts

"""The type of a `.grad` under the Engine, which lets no edit go unseen."""

from typing import Any

import torch
from torch import Tensor, nn

_PLAIN_DATA: Any = Tensor.data


class Gradient(Tensor):
    """A tensor whose version also counts edits through `.data` and NumPy. Operations on it return plain tensors.

    The Engine must know when gradients are zeroed, since their micro-batches then leave the step's mean.
    """

    __torch_function__: Any = nn.Parameter.__torch_function__

    @property
    def data(self) -> Tensor:
        return self.detach().as_subclass(Gradient)

    @data.setter
    def data(self, value: Tensor) -> None:
        _PLAIN_DATA.__set__(self, value)
        torch.autograd.graph.increment_version(self)

    def numpy(self, *, force: bool = False) -> Any:
        torch.autograd.graph.increment_version(self)
        return self.detach().numpy(force=force)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

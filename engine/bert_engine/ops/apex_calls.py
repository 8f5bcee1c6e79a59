"""Apex's native calls, for those who write an autograd function of their own. Autograd does not record them."""

import torch
from torch import Tensor

from bert_engine.ops import chain_calls as calls
from bert_engine.ops.chain import in_compute_type, require_tensors
from bert_engine.ops.chain_calls import ChainInputs

_GELU = "gelu_tanh"


@torch.no_grad()
def linear_bias_forward(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    require_tensors(input=input, weight=weight, bias=bias)
    return calls.forward(in_compute_type(ChainInputs(input, None, weight, bias)), None, calls.KEEP_NOTHING)[0]


@torch.no_grad()
def linear_bias_backward(input: Tensor, weight: Tensor, d_output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns d_input, d_weight and d_bias."""
    require_tensors(input=input, weight=weight, d_output=d_output)
    *saved, gradient = in_compute_type([*ChainInputs(input, None, weight), None, None, d_output])
    wanted = [True, False, True, True, False, False]
    d_input, _, d_weight, d_bias, _, _ = calls.backward(gradient, saved, None, calls.KEEP_NOTHING, wanted)
    return d_input, d_weight, d_bias


@torch.no_grad()
def linear_gelu_linear_forward(
    input: Tensor, weight1: Tensor, bias1: Tensor | None, weight2: Tensor, bias2: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns output1 (after the GELU, in its tanh form), output2 and gelu_in."""
    require_tensors(input=input, weight1=weight1, bias1=bias1, weight2=weight2, bias2=bias2)
    inputs = in_compute_type(ChainInputs(input, None, weight1, bias1, weight2, bias2))
    output2, gelu_in, output1 = calls.forward(inputs, _GELU, calls.KEEP_PRE_ACTIVATION)
    return output1, output2, gelu_in


@torch.no_grad()
def linear_gelu_linear_backward(
    input: Tensor, gelu_in: Tensor, output1: Tensor, weight1: Tensor, weight2: Tensor, d_output2: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns d_input, d_weight1, d_bias1, d_weight2 and d_bias2."""
    require_tensors(
        input=input, gelu_in=gelu_in, output1=output1, weight1=weight1, weight2=weight2, d_output2=d_output2
    )
    *saved, gradient = in_compute_type([*ChainInputs(input, None, weight1, None, weight2), gelu_in, output1, d_output2])
    wanted = [True, False, True, True, True, True]
    d_input, _, d_weight1, d_bias1, d_weight2, d_bias2 = calls.backward(
        gradient, saved, _GELU, calls.KEEP_PRE_ACTIVATION, wanted
    )
    return d_input, d_weight1, d_bias1, d_weight2, d_bias2

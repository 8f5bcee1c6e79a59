"""A linear op that rounds its operands to FP8 where the layer does, in plain PyTorch."""

import torch

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def least_scale(values, format, by_row=True):
    """The least power of two that holds each row, or the whole."""
    largest = values.abs().amax(-1, keepdim=True) if by_row else values.abs().max()
    return (largest.double() / torch.finfo(format).max).log2().ceil().clamp(min=-120).exp2()


def rounded(matrix, format, by_row=True, scale=None):
    """In float64."""
    values = matrix.detach().double()
    if not values.numel():
        return values
    scale = least_scale(values, format, by_row) if scale is None else scale
    return (values / scale).float().to(format).double() * scale


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight, bias):
        context.operands = rounded(x, E4M3), rounded(weight, E4M3, by_row=False)
        context.has_bias = bias is not None
        output = context.operands[0] @ context.operands[1].T
        return (output + bias if context.has_bias else output).to(x.dtype)

    @staticmethod
    def backward(context, d_output):
        (x, weight), d = context.operands, rounded(d_output, E5M2)
        return (d @ weight).to(d_output), (d.T @ x).to(d_output), d_output.sum(0) if context.has_bias else None


linear = _Linear.apply

"""Tolerances are relative to PyTorch's own error in the same type."""

import torch

OUTPUT_FACTOR, GRADIENT_FACTOR = 2, 3


def assert_as_accurate_as_torch(ours, torch_result, exact, factor=OUTPUT_FACTOR, name="result"):
    """`exact` is float64; `torch_result` is PyTorch in the type under test. NaN fails."""
    assert ours.shape == exact.shape, f"{name} has shape {tuple(ours.shape)}, not {tuple(exact.shape)}"
    if exact.numel() == 0:
        return
    error = (ours.double() - exact).abs().max().item()
    torch_error = (torch_result.double() - exact).abs().max().item()
    allowed = factor * torch_error + torch.finfo(ours.dtype).eps * exact.abs().max().item()
    assert error <= allowed, f"{name} is off by {error:.3g}; torch by {torch_error:.3g}, which allows {allowed:.3g}"

"""The fused ops."""

from bert_engine.ops.apex_calls import (
    linear_bias_backward,
    linear_bias_forward,
    linear_gelu_linear_backward,
    linear_gelu_linear_forward,
)

__all__ = ["linear_bias_backward", "linear_bias_forward", "linear_gelu_linear_backward", "linear_gelu_linear_forward"]

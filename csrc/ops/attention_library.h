// Attention through torch's fused CUDA kernels. They draw their dropout from torch's generator, not from our key.
#pragma once

#include "ops/attention.h"

namespace engine::ops {

Attended library_attention(const Tensor& qkv, const Attention& attention);

// The result's d_bias is [sequences, heads, max_length, max_length].
AttentionGradients library_attention_gradient(const Tensor& d_output, const Tensor& qkv, const Attended& attended,
                                              const Attention& attention, bool bias_wanted, const Context& context);

}  // namespace engine::ops

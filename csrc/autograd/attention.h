// The attention op outside a layer, so that benchmarks and tests can measure it alone. `qkv` is [batch, seq, 3 hidden],
// with a batch of 1 for cu_seqlens.
#pragma once

#include <optional>

#include "ops/attention.h"

namespace engine::ops {

// The output, [batch * seq, hidden], and the log-sum-exp. It refuses a call that would take torch's kernels.
std::tuple<Tensor, Tensor> standalone_attention(const Tensor& qkv, int64_t heads, double dropout_rate,
                                                const Tensor& key, const std::optional<Tensor>& cu_seqlens);

// The gradients of `qkv` and of the bias that was added to it.
std::tuple<Tensor, Tensor> standalone_attention_gradient(const Tensor& d_output, const Tensor& qkv,
                                                         const Tensor& output, const Tensor& log_sum_exp, int64_t heads,
                                                         double dropout_rate, const Tensor& key,
                                                         const std::optional<Tensor>& cu_seqlens);

}  // namespace engine::ops

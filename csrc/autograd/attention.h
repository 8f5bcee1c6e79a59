// The attention op outside a layer, so that benchmarks and tests can measure it alone.
#pragma once

#include <optional>

#include "ops/attention.h"

namespace engine::ops {

struct StandaloneAttention {
  int64_t heads;
  double dropout_rate;
  Tensor key;
  std::optional<Tensor> cu_seqlens;
  std::optional<int64_t> window;
  double rotary_theta;

  // `qkv` is [batch, seq, 3 hidden], with a batch of 1 for cu_seqlens, and counts as rotated already. Gives the output,
  // [batch * seq, hidden], and the log-sum-exp. It refuses a call that would take torch's kernels.
  std::tuple<Tensor, Tensor> forward(const Tensor& qkv) const;

  // The gradients of the QKV before its rotation and, where it is wanted, of the bias that was added to it.
  std::tuple<Tensor, Tensor> backward(const Tensor& d_output, const Tensor& qkv, const Tensor& output,
                                      const Tensor& log_sum_exp, bool bias_wanted) const;

 private:
  Attention checked(const Tensor& qkv) const;
};

}  // namespace engine::ops

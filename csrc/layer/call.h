// The arguments that a forward and its backward share, and their checks.
#pragma once

#include "layer/parameters.h"
#include "ops/attention.h"

namespace engine {

// A tensor that the call lacks is undefined.
struct Call {
  Tensor x;  // [batch, seq, hidden], or [tokens, hidden] with cu_seqlens
  Parameters parameters;
  at::ScalarType type;  // the one computed in: that of x, but for an fp32 residual
  Tensor bias;          // 4-D, added to the attention scores
  Tensor cu_seqlens;
  Tensor positions;    // [tokens], int32, for the rotation
  Tensor frequencies;  // [head size / 2], fp32, in place of those of rotary_theta
  Tensor dropout_key;
  int64_t max_seqlen;
  bool causal;
  bool bias_is_learned;

  template <class Visit>
  void each_tensor(const Visit& visit) {
    for (Tensor* tensor : {&x, &bias, &cu_seqlens, &positions, &frequencies, &dropout_key}) visit(*tensor);
    for (Tensor& tensor : parameters.tensors) visit(tensor);
  }

  // Raises unless everything but the parameters, which Weights checks, fits `config`.
  ops::Batch checked_batch(const LayerConfig& config) const;

  // Reads no value and no length, so it serves torch.compile's fake tensors too.
  ops::AttentionChoice choose_attention(const LayerConfig& config) const;
};

}  // namespace engine

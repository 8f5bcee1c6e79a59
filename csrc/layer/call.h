// The arguments that a forward and its backward share, and their checks.
#pragma once

#include "layer/weights.h"
#include "ops/attention.h"

namespace engine {

struct Call {
  Tensor x;  // [batch, seq, hidden], or [tokens, hidden] with cu_seqlens; its type is the one computed in
  std::vector<Tensor> parameters;
  std::optional<Tensor> bias;  // 4-D, added to the attention scores
  std::optional<Tensor> cu_seqlens;
  std::optional<Tensor> dropout_key;  // absent for no dropout
  int64_t max_seqlen;
  bool causal;
  bool bias_is_learned;

  // Raises unless everything but the parameters, which Weights checks, fits `config`.
  ops::Batch checked_batch(const LayerConfig& config) const;

  // Reads no value and no length, so it serves torch.compile's fake tensors too.
  ops::AttentionChoice choose_attention(const LayerConfig& config) const;
};

}  // namespace engine

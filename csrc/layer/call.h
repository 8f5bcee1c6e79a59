// The arguments that a forward and its backward share, and their checks.
#pragma once

#include <memory>

#include "layer/parameters.h"
#include "ops/attention.h"
#include "ops/fp8.h"

namespace engine {

// Takes a post-LN layer's output in FP8 from its last norm to the next layer, which saves that a pass. An edit through
// `.data` leaves no trace, so only a caller that runs the layers back to back brings one.
struct Handover {
  Tensor output;
  ops::Fp8 fp8;
};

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
  bool fp8;  // whether the products take FP8 operands
  // Empty, or for each row of the table what an Engine keeps of it: the bytes and the range of an Fp8Copy.
  std::vector<std::optional<std::pair<Tensor, Tensor>>> fp8_copies;
  std::shared_ptr<Handover> handover;  // may be null
  // int64: the tokens of a packed x that the output is for. Only attention mixes tokens, so past it no others are
  // computed.
  Tensor rows;

  template <class Visit>
  void each_tensor(const Visit& visit) {
    for (Tensor* tensor : {&x, &bias, &cu_seqlens, &positions, &frequencies, &dropout_key, &rows}) visit(*tensor);
    for (Tensor& tensor : parameters.tensors) visit(tensor);
  }

  // What the linear op `step` and its adapters read of the gradient of its output.
  ops::Forms forms_of_gradient(Step step) const {
    return !fp8 ? ops::Forms::values : parameters.joined_rank(step) ? ops::Forms::both : ops::Forms::fp8;
  }

  std::optional<ops::Fp8Copy> fp8_copy_of(size_t row) const {
    if (fp8_copies.empty()) return {};
    const auto& copy = fp8_copies.at(row);
    return copy ? std::optional(ops::Fp8Copy{copy->first, copy->second}) : std::nullopt;
  }

  // Raises unless everything but the parameters, which Weights checks, fits `config`.
  ops::Batch checked_batch(const LayerConfig& config) const;

  // Reads no value and no length, so it serves torch.compile's fake tensors too.
  ops::AttentionChoice choose_attention(const LayerConfig& config) const;
};

}  // namespace engine

// A call's parameters as the ops take them.
#pragma once

#include "layer/call.h"
#include "ops/convert.h"
#include "ops/linear.h"
#include "ops/norm.h"

namespace engine {

class Weights {
 public:
  // Checks them, and has `converter` join their parts and convert them to the call's type. A norm's may stay fp32. A
  // matrix that the call brings in FP8 is left out.
  Weights(const Call& call, const ParameterLayout& layout, const LayerConfig& config, ops::Converter& converter,
          bool with_matrices);

  ops::Linear linear(Step step) const { return {tensors_[2 * step], tensors_[2 * step + 1]}; }
  ops::Norm norm(Step step) const {
    return {tensors_[2 * step], tensors_[2 * step + 1], config_.layer_norm_eps, !config_.is_rms()};
  }

 private:
  const LayerConfig& config_;
  std::array<Tensor, kParameters> tensors_;
};

}  // namespace engine

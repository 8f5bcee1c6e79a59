// A call's parameters as the ops take them.
#pragma once

#include "layer/parameters.h"
#include "ops/convert.h"
#include "ops/linear.h"
#include "ops/norm.h"

namespace engine {

class Weights {
 public:
  // Checks them, and has `converter` join their parts and convert them to `type`. A norm's may stay fp32.
  Weights(const Parameters& parameters, const ParameterLayout& layout, const LayerConfig& config, at::ScalarType type,
          at::Device device, ops::Converter& converter, bool with_matrices);

  ops::Linear linear(Step step) const { return {tensors_[2 * step], tensors_[2 * step + 1]}; }
  ops::Norm norm(Step step) const {
    return {tensors_[2 * step], tensors_[2 * step + 1], config_.layer_norm_eps, !config_.is_rms()};
  }

 private:
  const LayerConfig& config_;
  std::array<Tensor, kParameters> tensors_;
};

}  // namespace engine

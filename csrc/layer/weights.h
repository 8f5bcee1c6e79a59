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

  // The one tensor of a step; undefined where the layer lacks that step.
  const Tensor& operator[](Step step) const { return of_[step].weight; }
  ops::Linear linear(Step step) const { return {of_[step].weight, of_[step].bias}; }
  ops::Norm norm(Step step) const {
    return {of_[step].weight, of_[step].bias, config_.layer_norm_eps, !config_.is_rms()};
  }
  const std::optional<ops::Fp8Copy>& fp8_copy(Step step) const { return of_[step].fp8_copy; }

 private:
  struct OfStep {
    Tensor weight, bias;
    std::optional<ops::Fp8Copy> fp8_copy;
  };

  const LayerConfig& config_;
  std::array<OfStep, kSteps> of_;
};

}  // namespace engine

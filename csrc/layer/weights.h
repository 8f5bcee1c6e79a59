// A call's parameters as the ops take them.
#pragma once

#include "layer/parameters.h"
#include "ops/linear.h"
#include "ops/norm.h"

namespace engine {

struct Weights {
  ops::Linear qkv, attention_output;
  ops::Norm attention_norm;
  ops::Linear intermediate, output;
  ops::Norm outer_norm;

  // Checks them, and in one launch joins their parts and converts them to `type`. A norm's may stay fp32.
  static Weights from(const Parameters& parameters, const ParameterLayout& layout, const LayerConfig& config,
                      at::ScalarType type, const ops::Context& context);
};

}  // namespace engine

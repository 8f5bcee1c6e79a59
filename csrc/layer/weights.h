// The layer's twelve parameters, which come as arguments so that a model can keep its own, and their gradients.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "layer/config.h"
#include "ops/linear.h"
#include "ops/norm.h"

namespace engine {

using at::Tensor;
using OptionalTensors = std::vector<std::optional<Tensor>>;

// H is the hidden size and I the intermediate one.
struct Weights {
  static constexpr size_t kCount = 12;

  ops::Linear qkv;               // [3 H, H]
  ops::Linear attention_output;  // [H, H]
  ops::Norm attention_norm;      // between attention and feed-forward
  ops::Linear intermediate;      // [I, H], or [2 I, H] with a gated activation
  ops::Linear output;            // [H, I]
  ops::Norm outer_norm;          // the first step of a pre-LN layer, the last of a post-LN one

  // `parameters` are the twelve in this order, each weight before its bias; or sixteen, which begin with the weights of
  // Q, K and V and then their biases. They are checked, and converted to `type` where they have another.
  static Weights from(const std::vector<Tensor>& parameters, const LayerConfig& config, at::ScalarType type,
                      const ops::Context& context);
};

struct GradientPair {
  ops::Gradient weight, bias;
};

struct WeightGradients {
  GradientPair qkv, attention_output, attention_norm, intermediate, output, outer_norm;

  // For each of the twelve that is `wanted`: its fp32 destination to add into, or else a new tensor, which is fp32 for
  // an fp32 parameter and otherwise of `type`. Those of Q, K and V always come as one. With `may_share`, new fp32
  // vectors lie in one allocation.
  static WeightGradients make(const std::vector<Tensor>& parameters, const std::vector<bool>& wanted,
                              const OptionalTensors& destinations, const LayerConfig& config, at::ScalarType type,
                              bool may_share, const ops::Context& context);

  // The twelve, without those that went to a destination.
  OptionalTensors returned();

 private:
  std::array<GradientPair*, Weights::kCount / 2> pairs();
};

}  // namespace engine

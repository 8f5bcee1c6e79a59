// The one table of a layer's parameters, and the form in which a call brings them. They are arguments, so that a model
// can keep its own.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "layer/config.h"
#include "support/context.h"

namespace engine {

using at::Tensor;
using ops::OptionalTensors;

// The layer's steps that have parameters. Each has two rows of the table: a weight and a bias, or a scale and a shift.
enum Step {
  kQkv,
  kAttentionOutput,
  kAttentionNorm,  // between attention and feed-forward
  kIntermediate,
  kOutput,
  kOuterNorm,  // the first step of a pre-LN layer, the last of a post-LN one
  kSteps
};

constexpr Step kLinearSteps[] = {kQkv, kAttentionOutput, kIntermediate, kOutput};

struct Parameter {
  enum class Role { weight, bias, scale, shift };

  const char* name;
  at::DimVector shape;
  Role role;
  bool present;
  int blocks = 1;  // how many are stacked in its rows: Q, K and V; or the gate and what it multiplies
};

constexpr size_t kParameters = 2 * kSteps;
using ParameterLayout = std::array<Parameter, kParameters>;

ParameterLayout parameter_layout(const LayerConfig& config);

// A low-rank adapter on the linear op `step`.
struct Adapter {
  Step step;
  std::optional<int> block;  // of the weight's rows; absent for all of them
  float scale;
  double dropout;

  int64_t rows(const ParameterLayout& layout) const {
    return layout[2 * step].shape[0] / (block ? layout[2 * step].blocks : 1);
  }
};

struct Parameters {
  std::vector<Tensor> tensors;  // those of the table, and then each adapter's a, [rank, in], and b, [rows, rank]
  // How many of them make up each parameter: none, one, or equal parts that are joined along their rows.
  std::array<int, kParameters> parts;
  std::vector<Adapter> adapters;

  size_t first_of(size_t parameter) const;
  at::ArrayRef<Tensor> parts_of(size_t parameter) const {
    return {tensors.data() + first_of(parameter), size_t(parts[parameter])};
  }

  size_t a_of(size_t adapter) const { return tensors.size() - 2 * (adapters.size() - adapter); }
  size_t b_of(size_t adapter) const { return a_of(adapter) + 1; }

  // The ranks of all the adapters on `step`, rounded up for the GEMMs. It serves torch.compile's fake tensors too.
  int64_t joined_rank(Step step) const;

  // Raises unless they fit `layout`. A linear op's bias may come or not, as it may on torch's own.
  void check(const ParameterLayout& layout, at::Device device) const;
};

}  // namespace engine

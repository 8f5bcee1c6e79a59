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

// The layer's steps that have parameters.
enum Step {
  kQkv,
  kAttentionOutput,
  kAttentionNorm,  // between attention and feed-forward
  kIntermediate,
  kOutput,
  kOuterNorm,  // the first step of a pre-LN layer, the last of a post-LN one
  kQkNorm,
  kPositions,  // the relative ones
  kSteps
};

constexpr Step kLinearSteps[] = {kQkv, kAttentionOutput, kIntermediate, kOutput};

// A step has at most one parameter that multiplies, and one that is added.
struct Parameter {
  // An `input` is no parameter of the module: each call brings its own, and gets its gradient in the same way.
  enum class Role { weight, bias, scale, shift, input };

  const char* name;
  Step step;
  Role role;
  at::DimVector blocks;  // the rows of each thing that is stacked in it: Q, K and V; or the gate and what it multiplies
  int64_t columns;       // 0 for a vector
  bool present = true;

  bool is_added() const { return role == Role::bias || role == Role::shift; }
  int64_t first_row_of(size_t block) const;
  int64_t rows() const { return first_row_of(blocks.size()); }
  at::DimVector shape() const { return columns ? at::DimVector{rows(), columns} : at::DimVector{rows()}; }
};

using ParameterLayout = std::vector<Parameter>;

ParameterLayout parameter_layout(const LayerConfig& config);

// The row of the table that holds the weight of a linear op, or its bias.
size_t row_of(const ParameterLayout& layout, Step step, Parameter::Role role = Parameter::Role::weight);
inline const Parameter& weight_of(const ParameterLayout& layout, Step step) { return layout[row_of(layout, step)]; }

// A low-rank adapter on the linear op `step`.
struct Adapter {
  Step step;
  std::optional<int> block;  // of the weight's rows; absent for all of them
  float scale;
  double dropout;
};

struct Parameters {
  std::vector<Tensor> tensors;  // those of the table, and then each adapter's a, [rank, in], and b, [rows, rank]
  // How many of them make up each parameter: none, one, or one for each of its blocks.
  std::vector<int> parts;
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

// Low-rank adapters (LoRA) on the layer's linear ops: each adds scale * dropout(x) a^T b^T to some of an op's columns.
//
// Those of one op are laid side by side in two matrices, so that an op takes the same few thin GEMMs however many it
// has. Only one with dropout needs a GEMM of its own on the way down, since its mask is its own.
#pragma once

#include "layer/call.h"
#include "layer/weight_gradients.h"
#include "layer/weight_products.h"

namespace engine {

class Adapters {
 public:
  // The matrices hold their values once `converter` has run.
  Adapters(const Call& call, const ParameterLayout& layout, ops::Converter& converter, const ops::Context& context);

  bool are_on(Step step) const { return !joined_[step].groups.empty(); }

  // x in the low rank: [tokens, Parameters::joined_rank].
  Tensor lowered(Step step, const Tensor& x, const ops::Context& context) const;

  // `output` with what the adapters add.
  Tensor added(Step step, const Tensor& low, const Tensor& output, const ops::Context& context) const;

 private:
  friend class AdapterGradients;

  // The adapters that read the same input.
  struct Group {
    Dropout dropout;
    Tensor down;  // [rank, in]: each one's a, and zeros in the rows of the other groups
  };
  struct Joined {
    std::vector<Group> groups;
    Tensor up;  // [out, rank]: each one's b times its scale, and zeros around them
  };
  struct Place {
    size_t group;
    int64_t first_rank, first_row;
  };

  void arrange(const Call& call, const ParameterLayout& layout);
  void allocate(const Call& call, const ParameterLayout& layout, const ops::Context& context);

  std::array<Joined, kSteps> joined_;
  std::vector<Place> places_;  // of each adapter
};

// The adapters' part in one backward. `d_output` is the gradient of the linear op's output.
class AdapterGradients {
 public:
  AdapterGradients(const Adapters& adapters, const Parameters& parameters, const GradientRequest& request,
                   const ops::Context& context);

  bool are_wanted(Step step) const { return of_[step].down_wanted || of_[step].up_wanted; }

  // `addend`, which may be undefined, plus what reaches the op's input through them.
  Tensor through(Step step, const Tensor& d_output, Tensor addend);

  void add_products(Step step, const Tensor& d_output, const Tensor& x, const Tensor& low,
                    ops::WeightProducts& products);

  // Once the products are done, takes each adapter's gradients out of them.
  void extract(WeightGradients& gradients, ops::Converter& converter) const;

 private:
  struct OfStep {
    bool down_wanted = false, up_wanted = false;
    Tensor d_low;
    std::vector<Tensor> d_down;  // fp32, for each group
    Tensor d_up;                 // fp32
  };

  const Tensor& d_low(Step step, const Tensor& d_output);

  const Adapters& adapters_;
  const Parameters& parameters_;
  const GradientRequest& request_;
  const ops::Context& context_;
  std::array<OfStep, kSteps> of_;
};

}  // namespace engine

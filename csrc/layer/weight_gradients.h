// Where one backward leaves the gradients of a call's parameters.
#pragma once

#include "layer/parameters.h"
#include "ops/convert.h"

namespace engine {

// Its lists have an entry for each tensor of the call's parameters.
struct GradientRequest {
  std::vector<bool> wanted;
  OptionalTensors destinations;  // fp32, to add into; the list may be empty
  bool may_share;                // whether several may lie in one allocation; the results of a compiled op may not
  std::vector<bool> overwrites;  // which destinations are written, and not added into; the list may be empty
};

struct GradientPair {
  ops::Gradient weight, bias;
};

class WeightGradients {
 public:
  // A gradient without a destination gets a new tensor: fp32 for an fp32 parameter, and otherwise of `type`.
  WeightGradients(const Parameters& parameters, const ParameterLayout& layout, const GradientRequest& request,
                  at::ScalarType type, const ops::Context& context);

  // What the ops write. It is whole even for a parameter that came in parts.
  const GradientPair& operator[](Step step) const { return pairs_[step]; }

  // For one of the call's tensors that is not in the table.
  ops::Gradient place_for(size_t tensor, const char* name);

  // One for each tensor, undefined where it was not wanted or went to its destination. `converter` splits those that
  // came in parts.
  std::vector<Tensor> finish(ops::Converter& converter);

 private:
  ops::Gradient& of_row(size_t row);
  at::ScalarType type_for(const Tensor& parameter) const;
  Tensor take(at::IntArrayRef shape, at::ScalarType type);
  ops::Gradient destination_of(size_t tensor, const char* name) const;
  ops::Gradient whole(size_t parameter);
  void split(size_t parameter, const Tensor& whole, ops::Converter& converter);

  const Parameters& parameters_;
  const ParameterLayout& layout_;
  const GradientRequest& request_;
  const at::ScalarType type_;
  const ops::Context& context_;
  std::array<GradientPair, kSteps> pairs_;
  std::vector<Tensor> results_;
  Tensor vectors_;    // holds all new fp32 vectors, where they may share
  int64_t room_ = 0;  // the floats that are left in it
};

}  // namespace engine

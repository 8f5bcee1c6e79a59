// The fused optimizer: a table of a model's parameters on their device, and the passes over it.
#pragma once

#include <optional>
#include <vector>

#include "kernels/optimizer.h"
#include "support/context.h"

namespace engine::ops {

// Contiguous tensors of one size on one device: fp32, but for the copy.
struct OptimizedParameter {
  Tensor weight;
  std::optional<Tensor> gradient, mean, variance;  // none for a frozen one
  std::optional<Tensor> copy;
  bool decays;
};

class Optimizer {
 public:
  // It keeps the tensors alive, and their addresses: make a new one when any of them moves.
  explicit Optimizer(std::vector<OptimizedParameter> parameters);

  void round_copies() const;

  // `scalars` is fp64 and holds kernels::OptimizerScalars, `totals` is fp32 and holds kernels::StepTotals,
  // and `updates` is int64, with a count for each parameter.
  void step(const kernels::UpdateRule& rule, const Tensor& scalars, const Tensor& totals, const Tensor& updates) const;

 private:
  kernels::SlotTable table() const;

  std::vector<OptimizedParameter> parameters_;
  Type copy_type_ = Type::bf16;
  Tensor slots_, slot_of_chunk_, chunk_sums_, slot_steps_;  // the kernels' structs, as bytes
};

}  // namespace engine::ops

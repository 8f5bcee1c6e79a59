// The fused optimizer: a table of a model's parameters on their device, and the passes over it.
#pragma once

#include <c10/core/DeviceGuard.h>

#include <optional>
#include <vector>

#include "kernels/optimizer.h"
#include "support/context.h"

namespace engine::ops {

// The tensors of a kernels::Slot: contiguous, and on one device. Those that share an `fp8_range` have one scale.
struct OptimizedParameter {
  std::optional<Tensor> weight, copy, fp8_bytes, fp8_range, gradient, mean, variance, direction, updates;
  kernels::Rule rule;
  double peak_rate, weight_decay, direction_gain;
  bool overwritten;
};

// An update is `measure`, `decide`, `apply` for each pass of each rule that a parameter has, and `finish`.
class Optimizer {
 public:
  // `scalars` is fp64 and holds kernels::OptimizerScalars, and `totals` is fp32 and holds kernels::StepTotals.
  // It keeps the tensors alive, and their addresses: make a new one when any of them moves.
  Optimizer(std::vector<OptimizedParameter> parameters, const kernels::UpdateSettings& settings, Tensor scalars,
            Tensor totals);

  void round_copies() const { run(kernels::RoundCopies{update_.table}), finish(); }
  void leave_stale(bool leaves) { update_.leaves_stale = leaves; }
  void measure() const { run(kernels::MeasureGradients{update_}); }
  void decide() const { run(kernels::DecideStep{update_}); }
  template <class Pass>
  void apply() const {
    run(kernels::ApplyPass<Pass>{update_});
  }
  // In place of `apply<AdamW>`, for the parameters from `first` up to `end`. Only on a GPU, and without FP8 copies.
  void apply_adamw_to(size_t first, size_t end, bool in_background) const;
  void finish() const;

  // [slots, 2] in fp64: each slot's sums, of `measure` or the last pass. Processes that share a parameter add them up.
  Tensor slot_sums() const {
    return slot_steps_.view(at::kDouble).view({update_.table.slot_count, -1}).narrow(1, 0, 2);
  }

 private:
  void plan_fp8_copies(std::vector<kernels::Slot>& slots);

  template <class Kernel>
  void run(const Kernel& kernel) const {
    c10::DeviceGuard guard(scalars_.device());
    launch(kernel, scalars_.device());
  }

  std::vector<OptimizedParameter> parameters_;
  Tensor scalars_, totals_;
  Tensor slots_, slot_of_chunk_, chunk_sums_, slot_steps_, fp8_parts_;  // the kernels' structs, as bytes
  std::vector<kernels::Fp8Copy> fp8_copies_;
  std::vector<int64_t> first_chunks_;  // of each parameter, and then the count of all
  kernels::Update update_;
};

}  // namespace engine::ops

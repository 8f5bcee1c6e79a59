// The weight gradients of one backward. A small batch waits for the host, so on Hopper they share one launch.
#pragma once

#include <c10/util/SmallVector.h>

#include "kernels/hopper_gemm.h"
#include "ops/hopper_gemm.h"

namespace engine::ops {

class WeightProducts {
 public:
  // `x` has the batch's rows and type.
  WeightProducts(const Tensor& x, const Context& context) : context_(context), waits_(hopper::groups_gradients(x)) {}

  // Whether operands must keep their values until `finish`.
  bool waits() const { return waits_; }

  // d_output^T x.
  void add(const Tensor& d_output, const Tensor& x, const Gradient& d_weight) {
    if (d_weight) pending_.push_back({d_output, x, d_weight});
    if (!waits_ || pending_.size() == kernels::WeightGradientGemms::kMost) finish();
  }

  void finish() {
    if (!waits_ || !hopper::weight_gradients(pending_)) {
      for (const auto& [d_output, x, d_weight] : pending_) linear_weight_gradient(d_output, x, d_weight, context_);
    }
    pending_.clear();
  }

 private:
  const Context& context_;
  const bool waits_;
  c10::SmallVector<hopper::WeightProduct, 4> pending_;
};

}  // namespace engine::ops

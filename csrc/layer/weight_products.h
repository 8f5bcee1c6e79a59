// The weight gradients of one backward. Nothing in it waits for them, so on Hopper they may take a side stream.
#pragma once

#include <c10/util/SmallVector.h>

#include "kernels/hopper_gemm.h"
#include "ops/hopper_gemm.h"
#include "support/side_stream.h"

namespace engine::ops {

class WeightProducts {
 public:
  // `x` has the batch's rows and type, and the attention's width.
  WeightProducts(const Tensor& x, bool fp8, const Context& context)
      : context_(context), grouped_(hopper::groups_gradients(x)), beside_(!fp8 && pays_beside(x)), side_(x.device()) {}

  // Whether operands must keep their values until `finish`.
  bool waits() const { return grouped_ || beside_; }

  // d_output^T x.
  void add(const Tensor& d_output, const Tensor& x, const Gradient& d_weight) {
    if (d_weight) products_.push_back({d_output, x, d_weight});
    const size_t group = !grouped_ ? 1 : beside_ ? 2 : kernels::WeightGradientGemms::kMost;
    if (products_.size() - started_ == group) start();
  }

  void finish() {
    start();
    side_.join();
    products_.clear(), started_ = 0;
  }

 private:
  // A small batch outside a graph waits for the host, which a fork would burden. A large one gains only while another
  // stream holds some multiprocessors, and otherwise loses a little if it is in FP8 or narrow.
  static bool pays_beside(const Tensor& x) {
    constexpr int kLeastWidth = 1024;
    if (!uses_hopper(x.device())) return false;
    return x.size(0) > hopper::kMostGroupedTokens ? x.size(1) >= kLeastWidth : is_capturing(x.device());
  }

  void start() {
    const auto group = at::ArrayRef<hopper::WeightProduct>(products_).slice(started_);
    if (group.empty()) return;
    const auto multiply = [&] {
      if (grouped_) return hopper::weight_gradients(group, share(group), context_);
      for (const auto& [d_output, x, d_weight] : group) linear_weight_gradient(d_output, x, d_weight, context_);
    };
    if (beside_) {
      side_.run(multiply);
    } else {
      multiply();
      products_.clear();
    }
    started_ = products_.size();
  }

  // Of the multiprocessors. Beside a few tokens' kernels, which each need theirs at once, a group leaves many of them
  // free. The last one has less time until the join.
  double share(at::ArrayRef<hopper::WeightProduct> group) const {
    constexpr int kFewTokens = 768;
    if (!beside_ || group[0].x.size(0) > kFewTokens) return 1;
    return started_ ? 0.61 : 0.46;
  }

  const Context& context_;
  const bool grouped_;  // whether several products share a launch
  const bool beside_;
  c10::SmallVector<hopper::WeightProduct, 4> products_;
  size_t started_ = 0;
  SideStream side_;  // last, so that it is joined before the operands are freed
};

}  // namespace engine::ops

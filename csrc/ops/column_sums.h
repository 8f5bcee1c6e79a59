// Sums over rows, in a fixed order.
#pragma once

#include <array>

#include "kernels/column_sums.h"
#include "support/context.h"

namespace engine::ops {

// The sum of the rows of a contiguous [rows, columns]: the gradient of a bias.
void column_sums(const Tensor& matrix, const Gradient& sums, const Context& context);

// Adds up what a kernel left in `partials`, [parts, sums.size(), columns], fp32 or fp64: at once, unless the context
// collects such sums.
void finish_sums(const Tensor& partials, at::ArrayRef<Gradient> sums, const Context& context);

// Collects sums, so that one launch finishes them all.
class PendingSums {
 public:
  void add(const Tensor& partials, at::ArrayRef<Gradient> sums);
  void finish();

 private:
  kernels::FinishSums kernel_;
  std::array<Tensor, kernels::FinishSums::kMostVectors> partials_;
};

}  // namespace engine::ops

// Sums over rows, in a fixed order.
#pragma once

#include "ops/context.h"

namespace engine::ops {

// The sum of the rows of a contiguous [rows, columns]: the gradient of a bias.
void column_sums(const Tensor& matrix, const Gradient& sums, const Context& context);

// Adds up what a kernel left in `partials`, [parts, sums.size(), columns], fp32 or fp64.
void finish_sums(const Tensor& partials, at::ArrayRef<Gradient> sums);

}  // namespace engine::ops

// Many matrix products of one shape at once, as torch.baddbmm, which first copies the addend into the output.
#pragma once

#include "support/context.h"

namespace engine::ops {

// output = alpha * a b + beta * addend, summed in fp32. All are bf16 stacks of matrices on one device, and contiguous,
// but that `a` and `b` may be transposed. Where beta is 0, `addend` is not read and may be `output`.
void batched_product(const Tensor& output, const Tensor& a, const Tensor& b, const Tensor& addend, float alpha,
                     float beta);

}  // namespace engine::ops

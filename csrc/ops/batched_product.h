// Many matrix products of one shape at once, as torch.baddbmm, which first copies the addend into the output.
#pragma once

#include "support/context.h"

namespace engine::ops {

// output = alpha * a b + beta * addend, summed in fp32. All are bf16 stacks of matrices on one device, and contiguous,
// but that `a` and `b` may be transposed. Where beta is 0, `addend` is not read and may be `output`. A GPU
// without bf16 multiplies in fp16, so the values must lie in that range.
void batched_product(const Tensor& output, const Tensor& a, const Tensor& b, const Tensor& addend, float alpha,
                     float beta);

// The same for `b` = a^T and a symmetric addend, which on Hopper takes little more than half the work.
void symmetric_product(const Tensor& output, const Tensor& a, const Tensor& addend, float alpha, float beta);

}  // namespace engine::ops

// A linear layer and the softmax cross-entropy of its logits, which are kept once, in the compute type. Tensors are
// contiguous and aligned.
#pragma once

#include "ops/linear.h"

namespace engine::ops {

struct Scores {
  Tensor logits;   // [rows, out]
  Tensor of_rows;  // [rows, 3], fp32: what backward needs of each row
  Tensor total;    // [3], fp32: the mean loss, the rows that count, and those predicted right
};

// Only the first `classes` outputs take part. A negative label ignores its row.
Scores linear_cross_entropy(const Tensor& x, const Linear& weights, const Tensor& labels, int64_t classes,
                            const Context& context);

// Returns the gradient of x, and overwrites the logits with theirs. `d_loss` is one fp32 number.
Tensor linear_cross_entropy_gradient(const Tensor& d_loss, const Tensor& x, const Tensor& weight, const Tensor& labels,
                                     int64_t classes, const Scores& scores, const Gradient& d_weight,
                                     const Gradient& d_bias, const Context& context);

}  // namespace engine::ops

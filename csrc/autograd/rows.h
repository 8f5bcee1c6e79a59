// Packing and unpacking of hidden states, each with its change of type in one launch. Both are differentiable.
#pragma once

#include "support/context.h"

namespace engine::ops {

// The rows of `x`, [batch, seq, hidden], at `positions`, which rise and count through the flattened batch.
Tensor packed_rows(const Tensor& x, const Tensor& positions, at::ScalarType type);

// [batch, seq, hidden] again, with zeros in the other rows.
Tensor padded_rows(const Tensor& packed, const Tensor& positions, int64_t batch, int64_t seq, at::ScalarType type);

}  // namespace engine::ops

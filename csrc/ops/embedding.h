// The sum of one row from each of up to three tables. Tensors are contiguous and aligned.
#pragma once

#include "support/context.h"

namespace engine::ops {

// Tables of [rows, columns], each with its ids of [tokens], give [tokens, columns] in `type`.
Tensor embedding(at::TensorList tables, at::TensorList ids, at::ScalarType type, const Context& context);

// Adds each row of `d_output` to the row of each of `d_tables` that its id names.
void embedding_gradient(const Tensor& d_output, at::TensorList ids, at::TensorList d_tables, const Context& context);

}  // namespace engine::ops

// The ops around the stack of layers: embeddings and the loss.
#pragma once

#include "autograd/call.h"

namespace engine::ops {

Tensor differentiable_embedding(const std::vector<Tensor>& tables, const std::vector<Tensor>& ids, at::ScalarType type,
                                Destinations destinations);

// The mean loss, the rows that count, and those predicted right. `copies` are read in place of the weight and the bias.
std::vector<Tensor> differentiable_cross_entropy(const Tensor& x, const Tensor& weight,
                                                 const std::optional<Tensor>& bias, const std::vector<Tensor>& copies,
                                                 const Tensor& labels, int64_t classes, Destinations destinations);

}  // namespace engine::ops

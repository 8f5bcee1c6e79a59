// The norm op for callers outside the layer, with any leading dimensions: dropout alone, or a norm alone.
#pragma once

#include <optional>

#include "support/context.h"

namespace engine::ops {

// Its own gradient, too.
Tensor standalone_dropout(const Tensor& x, double rate, const Tensor& key);

// The output and the statistics.
std::tuple<Tensor, Tensor> standalone_norm(const Tensor& x, const Tensor& scale, const Tensor& shift, double epsilon);

// The input's gradient. Those of the parameters are added into the tensors that are given.
Tensor standalone_norm_gradient(const Tensor& d_output, const Tensor& x, const Tensor& statistics, const Tensor& scale,
                                const Tensor& shift, const std::optional<Tensor>& d_scale,
                                const std::optional<Tensor>& d_shift);

}  // namespace engine::ops

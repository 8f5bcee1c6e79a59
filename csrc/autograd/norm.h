// The norm op for callers outside the layer, with any leading dimensions: dropout alone, or a norm alone.
#pragma once

#include "autograd/call.h"

namespace engine::ops {

Tensor differentiable_dropout(const Tensor& x, double rate, const Tensor& key);

// The output is of `type`: that of `x`, or a half type beside fp32.
Tensor differentiable_norm(const Tensor& x, const Tensor& scale, const std::optional<Tensor>& shift, double epsilon,
                           bool centered, at::ScalarType type, Destinations destinations);

}  // namespace engine::ops

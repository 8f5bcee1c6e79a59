// Rotary positions for the Q and K of an attention. Without `rotary_theta`, nothing is rotated.
#pragma once

#include "ops/attention.h"
#include "ops/linear.h"

namespace engine::ops {

// The QKV that `attention` takes: x W^T + b, rotated.
Tensor project_qkv(const Tensor& x, const Linear& weights, const Attention& attention, const Context& context);

// In place, for a QKV that was made otherwise. `backward` turns the other way.
void rotate(const Tensor& qkv, const Attention& attention, bool backward = false);

}  // namespace engine::ops

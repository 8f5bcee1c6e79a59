// Rotary positions for the Q and K of an attention. Without `rotary_theta`, nothing is rotated.
#pragma once

#include "ops/attention.h"
#include "ops/linear.h"

namespace engine::ops {

// The QKV that `attention` takes: x W^T + b, rotated.
Tensor project_qkv(const Tensor& x, const Linear& weights, const Attention& attention, const Context& context);

// In place, for a QKV that was made otherwise.
void rotate(const Tensor& qkv, const Attention& attention);

// In place, the other way. Where it turns anything, it fills in `rounded`.
void rotate_gradient(const Tensor& d_qkv, const Attention& attention, const kernels::Fp8Guess& rounded);

}  // namespace engine::ops

// What lies between the QKV product and the attention: a norm on each head of Q and K, and then rotary positions.
// An attention may have either, or neither.
#pragma once

#include "ops/attention.h"
#include "ops/linear.h"

namespace engine::ops {

// x W^T + b, normed and rotated. `unnormed` is that of a Qkv, and may be undefined.
Tensor project_qkv(const Tensor& x, const Linear& weights, const Attention& attention, const Tensor& unnormed,
                   const Context& context);

// In place, for a product that was made otherwise.
void norm_and_rotate(const Qkv& qkv, const Attention& attention);

// The way back has two steps, and both take a gradient that may have a share of dK and dV for each head of Q.

// In place. Where it turns anything, it fills in `rounded`.
void rotate_gradient(const Tensor& shares, const Attention& attention, const kernels::Fp8Estimate& rounded);

// For an attention that `finishes_gradient`. It may overwrite `shares`.
Tensor finish_gradient(const Tensor& shares, const Qkv& qkv, const Attention& attention, const Gradient& d_scales,
                       const Context& context, const kernels::Fp8Estimate& rounded);

}  // namespace engine::ops

#include "ops/rotary.h"

#include "ops/hopper_gemm.h"

namespace engine::ops {
namespace {

kernels::Rotate rotation_of(const Tensor& qkv, const Attention& attention) {
  return {type_of(qkv), pointer(qkv), attention.batch.sequences_of(qkv), attention.shape, attention.rotary()};
}

}  // namespace

Tensor project_qkv(const Tensor& x, const Linear& weights, const Attention& attention, const Context& context) {
  if (!attention.rotary_theta) return linear(x, weights, context);
  const Tensor qkv = context.take({x.size(0), weights.weight.size(0)}, x.scalar_type());
  if (hopper::linear_rotation(x, weights, qkv, rotation_of(qkv, attention))) return qkv;
  multiply({Gemm::Form::forward, x, weights.weight, qkv, weights.bias, {}}, context);
  rotate(qkv, attention);
  return qkv;
}

void rotate(const Tensor& qkv, const Attention& attention) {
  if (attention.rotary_theta && qkv.numel()) launch(rotation_of(qkv, attention), qkv.device());
}

void rotate_gradient(const Tensor& d_qkv, const Attention& attention, const kernels::Fp8Guess& rounded) {
  if (!attention.rotary_theta || !d_qkv.numel()) return;
  kernels::Rotate kernel = rotation_of(d_qkv, attention);
  kernel.backward = true, kernel.rounded = rounded;
  launch(kernel, d_qkv.device());
}

}  // namespace engine::ops

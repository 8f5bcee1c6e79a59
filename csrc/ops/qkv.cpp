#include "ops/qkv.h"

#include "ops/column_sums.h"
#include "ops/hopper_gemm.h"

namespace engine::ops {
namespace {

// That of a QKV, or of the shares of its gradient.
kernels::AttentionShape shape_of(const Tensor& matrix, const Attention& attention) {
  const auto [heads, kv_heads, head_size] = attention.shape;
  return {heads, int(matrix.size(1) / head_size - heads) / 2, head_size};
}

kernels::Rotate rotation_of(const Tensor& qkv, const Attention& attention) {
  return {type_of(qkv), pointer(qkv), attention.batch.sequences_of(qkv), shape_of(qkv, attention), attention.rotary()};
}

}  // namespace

Tensor project_qkv(const Tensor& x, const Linear& weights, const Attention& attention, const Tensor& unnormed,
                   const Context& context) {
  if (!attention.rotary_theta) {
    const Tensor qkv = linear(x, weights, context);
    return norm_and_rotate({qkv, unnormed}, attention), qkv;
  }
  const Qkv qkv{context.take({x.size(0), weights.weight.size(0)}, x.scalar_type()), unnormed};
  if (hopper::linear_rotation(x, weights, qkv, attention)) return qkv.values;
  multiply({Gemm::Form::forward, x, weights.weight, qkv.values, weights.bias, {}}, context);
  norm_and_rotate(qkv, attention);
  return qkv.values;
}

void norm_and_rotate(const Qkv& qkv, const Attention& attention) {
  const Tensor& values = qkv.values;
  if (!values.numel()) return;
  if (attention.qk_scales.defined()) {
    launch(kernels::NormHeads{type_of(values), pointer(values), pointer(qkv.unnormed), values.size(0), attention.shape,
                              attention.qk_norm()},
           values.device());
  }
  if (attention.rotary_theta) launch(rotation_of(values, attention), values.device());
}

void rotate_gradient(const Tensor& shares, const Attention& attention, const kernels::Fp8Estimate& rounded) {
  if (!attention.rotary_theta || !shares.numel()) return;
  kernels::Rotate kernel = rotation_of(shares, attention);
  kernel.backward = true, kernel.rounded = rounded;
  launch(kernel, shares.device());
}

Tensor finish_gradient(const Tensor& shares, const Qkv& qkv, const Attention& attention, const Gradient& d_scales,
                       const Context& context, const kernels::Fp8Estimate& rounded) {
  const kernels::AttentionShape& shape = attention.shape;
  const int shares_per_head = shape_of(shares, attention).kv_heads / shape.kv_heads;
  if (shares_per_head == 1 && !qkv.unnormed.defined() && !rounded.bytes) return shares;
  const Tensor d_qkv = shares_per_head == 1 ? shares : context.take(qkv.values.sizes(), shares.scalar_type());
  const int64_t tokens = shares.size(0), parts = std::clamp<int64_t>(tokens / 2, 1, 1024);
  const Tensor partials = d_scales ? context.temporary({parts, 1, 2 * shape.head_size}, at::kFloat) : Tensor();
  launch(kernels::FinishQkvGradient{type_of(shares), pointer(shares), shares_per_head, pointer(d_qkv),
                                    pointer(qkv.unnormed), tokens, shape, attention.qk_norm(), pointer<float>(partials),
                                    parts, rounded},
         context.device);
  if (d_scales) finish_sums(partials, d_scales, context);
  return d_qkv;
}

}  // namespace engine::ops

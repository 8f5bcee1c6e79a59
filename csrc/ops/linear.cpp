#include "ops/linear.h"

#include "ops/activation.h"
#include "ops/gemm.h"

namespace engine::ops {

using Form = Gemm::Form;

Tensor linear(const Tensor& x, const Linear& weights, const Context& context) {
  Tensor output = context.take({x.size(0), weights.weight.size(0)}, x.scalar_type());
  multiply({Form::forward, x, weights.weight, output, weights.bias, {}}, context);
  return output;
}

Tensor linear_input_gradient(const Tensor& d_output, const Tensor& weight, const Tensor& addend,
                             const Context& context) {
  Tensor d_input = context.take({d_output.size(0), weight.size(1)}, d_output.scalar_type());
  multiply({Form::input_gradient, d_output, weight, d_input, {}, addend}, context);
  return d_input;
}

void linear_weight_gradient(const Tensor& d_output, const Tensor& x, const Gradient& d_weight, const Context& context) {
  if (!d_weight) return;
  multiply({Form::weight_gradient, d_output, x, d_weight.into, {}, d_weight.accumulate ? d_weight.into : Tensor()},
           context);
}

Activated linear_activation(const Tensor& x, const Linear& weights, Activation activation, Keep keep,
                            const Context& for_output, const Context& for_kept) {
  const bool in_place = keep == Keep::nothing && !is_gated(activation);
  const Tensor pre_activation = linear(x, weights, in_place ? for_output : for_kept);
  const Operands operands = operands_in(pre_activation, activation);
  const Tensor output = in_place ? pre_activation : for_output.take(operands.input.sizes(), x.scalar_type());
  activate(activation, operands, output);
  return {output, keep == Keep::nothing ? Tensor() : pre_activation};
}

ActivationGradient linear_activation_gradient(const Tensor& d_output, const Tensor& weight, const Tensor& kept,
                                              Activation activation, Keep keep, bool recompute, const Gradient& d_bias,
                                              const Context& context) {
  TORCH_INTERNAL_ASSERT(keep == Keep::pre_activation || (keep == Keep::fastest && !recompute));
  // One result takes the place of the gradient that the pass reads: the one of its shape.
  const Tensor d_activated = linear_input_gradient(d_output, weight, {}, context);
  const auto like_kept = [&] { return context.take(kept.sizes(), kept.scalar_type()); };
  ActivationGradient result{is_gated(activation) ? like_kept() : d_activated, {}};
  if (recompute) result.recomputed = is_gated(activation) ? d_activated : like_kept();
  activate_backward(activation, d_activated, operands_in(kept, activation), false,
                    {operands_in(result.d_pre_activation, activation), result.recomputed, d_bias}, context);
  return result;
}

std::string explain_linear_activation(at::Device device, at::ScalarType, int64_t, int64_t, Activation) {
  return device.is_cpu() ? "torch's GEMM and one pass" : "cuBLASLt and one pass";
}

}  // namespace engine::ops

#include "ops/linear.h"

#include "ops/hopper_gemm.h"

namespace engine::ops {
namespace {

using Form = Gemm::Form;

void run(const Gemm& gemm, const Context& context) {
  if (!hopper::multiply(gemm)) multiply(gemm, context);
}

Tensor product_plus(Form form, const Tensor& a, const Tensor& weight, const Tensor& addend, const Context& context) {
  const int64_t columns = weight.size(form == Form::forward ? 0 : 1);
  Tensor output = context.take({a.size(0), columns}, (addend.defined() ? addend : a).scalar_type());
  run({form, a, weight, output, {}, addend}, context);
  return output;
}

// The Hopper GEMM is quickest when forward computes the slope beside the value. Forward and backward may take
// different kernels, so this depends only on what both of them see.
bool holds_slope(const Tensor& kept, Activation activation, Keep keep) {
  return keep == Keep::fastest && !is_gated(activation) &&
         !hopper::obstacle(kept.device(), kept.scalar_type(), 0, kept.size(1));
}

}  // namespace

Tensor linear(const Tensor& x, const Linear& weights, const Context& context) {
  Tensor output = context.take({x.size(0), weights.weight.size(0)}, x.scalar_type());
  run({Form::forward, x, weights.weight, output, weights.bias, {}}, context);
  return output;
}

Tensor linear_add(const Tensor& x, const Tensor& weight, const Tensor& addend, const Context& context) {
  return product_plus(Form::forward, x, weight, addend, context);
}

Tensor linear_input_gradient(const Tensor& d_output, const Tensor& weight, const Tensor& addend,
                             const Context& context) {
  return product_plus(Form::input_gradient, d_output, weight, addend, context);
}

void linear_weight_gradient(const Tensor& d_output, const Tensor& x, const Gradient& d_weight, const Context& context) {
  if (!d_weight) return;
  run({Form::weight_gradient, d_output, x, d_weight.into, {}, d_weight.accumulate ? d_weight.into : Tensor()}, context);
}

Activated linear_activation(const Tensor& x, const Linear& weights, Activation activation, Keep keep,
                            const Context& for_output, const Context& for_kept) {
  const int64_t rows = x.size(0), out = weights.weight.size(0);
  const at::ScalarType type = x.scalar_type();
  const Activated results{for_output.take({rows, is_gated(activation) ? out / 2 : out}, type),
                          keep == Keep::nothing ? Tensor() : for_kept.take({rows, out}, type)};
  const bool slope = holds_slope(results.kept, activation, keep);
  if (hopper::linear_activation(x, weights, activation, results, slope)) return results;

  Tensor pre_activation = results.kept;
  if (keep == Keep::nothing) {
    pre_activation = is_gated(activation) ? for_output.temporary({rows, out}, type) : results.output;
  }
  run({Form::forward, x, weights.weight, pre_activation, weights.bias, {}}, for_output);
  activate(activation, operands_in(pre_activation, activation), results.output, slope ? results.kept : Tensor());
  return results;
}

ActivationGradient linear_activation_gradient(const Tensor& d_output, const Tensor& weight, const Tensor& kept,
                                              Activation activation, Keep keep, bool recompute, const Gradient& d_bias,
                                              const Context& context) {
  TORCH_INTERNAL_ASSERT(keep == Keep::pre_activation || (keep == Keep::fastest && !recompute));
  const Tensor d_pre_activation = context.take(kept.sizes(), kept.scalar_type());
  const Tensor recomputed = recompute ? context.take({kept.size(0), weight.size(1)}, kept.scalar_type()) : Tensor();
  linear_activation_gradient(d_output, weight, activation, operands_in(kept, activation),
                             holds_slope(kept, activation, keep),
                             {operands_in(d_pre_activation, activation), recomputed, d_bias}, context);
  return {d_pre_activation, recomputed};
}

void linear_activation_gradient(const Tensor& d_output, const Tensor& weight, Activation activation,
                                const Operands& operands, bool input_is_slope, const ActivationResults& results,
                                const Context& context) {
  if (hopper::linear_activation_gradient(d_output, weight, activation, operands, input_is_slope, results, context)) {
    return;
  }
  // The pass works in place, where one of its results can hold the gradient that it reads.
  Tensor d_activated = is_gated(activation) ? results.output : results.gradients.input;
  if (!d_activated.defined()) d_activated = context.temporary(operands.input.sizes(), d_output.scalar_type());
  run({Form::input_gradient, d_output, weight, d_activated, {}, {}}, context);
  activate_backward(activation, d_activated, operands, input_is_slope, results, context);
}

std::string explain_linear_activation(at::Device device, at::ScalarType type, int64_t in, int64_t out,
                                      Activation activation) {
  if (device.is_cpu()) return "a GEMM and one pass";
  if (const char* obstacle = hopper::obstacle(device, type, in, is_gated(activation) ? out / 2 : out)) {
    return std::string("cuBLASLt and one pass, since ") + obstacle;
  }
  return "the Hopper GEMM's epilogue";
}

}  // namespace engine::ops

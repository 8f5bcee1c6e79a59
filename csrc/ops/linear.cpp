#include "ops/linear.h"

#include <algorithm>
#include <limits>

#include "kernels/fused_gemm.h"
#include "ops/activation.h"
#include "ops/column_sums.h"
#include "ops/gemm.h"

namespace engine::ops {
namespace {

using Form = Gemm::Form;

// Why the Hopper GEMM cannot take such a product, or null where it can.
const char* obstacle_to_hopper(at::Device device, at::ScalarType type, int64_t depth, int64_t columns,
                               Activation activation) {
  if (type != at::kHalf && type != at::kBFloat16) return "the Hopper GEMM takes fp16 and bf16";
  if (is_gated(activation)) return "the activation is gated";
  if (depth % 8 || columns % 8) return "the Hopper GEMM needs sizes that are multiples of 8";
  return uses_hopper(device) ? nullptr : "the Hopper kernels are off, or this GPU is no Hopper";
}

// The Hopper GEMM is quickest when forward computes the slope beside the value. Forward and backward may take
// different kernels, so this depends only on what both of them see.
bool holds_slope(const Tensor& kept, Activation activation, Keep keep) {
  return keep == Keep::fastest && !obstacle_to_hopper(kept.device(), kept.scalar_type(), 0, kept.size(1), activation);
}

#ifdef WITH_SM90
bool suits_hopper(const Tensor& a, int64_t columns, Activation activation, std::initializer_list<Tensor> others) {
  constexpr int64_t kMostSize = std::numeric_limits<int>::max() / 2;
  const auto [least, most] = std::minmax({a.size(0), a.size(1), columns});
  const auto aligned = [](const Tensor& tensor) { return is_aligned(pointer(tensor)); };
  return !obstacle_to_hopper(a.device(), a.scalar_type(), a.size(1), columns, activation) && least > 0 &&
         most <= kMostSize && aligned(a) && std::all_of(others.begin(), others.end(), aligned);
}

kernels::FusedGemm fused_gemm(Activation activation, const Tensor& a, const Tensor& weight, const Tensor& output,
                              const Tensor& kept, bool slope) {
  return {activation, type_of(a),      int(a.size(0)),  int(output.size(1)), int(a.size(1)),
          pointer(a), pointer(weight), pointer(output), pointer(kept),       slope};
}
#endif

}  // namespace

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
  const int64_t rows = x.size(0), out = weights.weight.size(0);
  const at::ScalarType type = x.scalar_type();
  const Tensor output = for_output.take({rows, is_gated(activation) ? out / 2 : out}, type);
  const Tensor kept = keep == Keep::nothing ? Tensor() : for_kept.take({rows, out}, type);
  const bool slope = holds_slope(kept, activation, keep);
#ifdef WITH_SM90
  if (suits_hopper(x, out, activation, {weights.weight, weights.bias})) {
    const kernels::GemmActivate gemm{fused_gemm(activation, x, weights.weight, output, kept, slope),
                                     pointer(weights.bias)};
    gemm.on_cuda(gpu_of(x.device()));
    return {output, kept};
  }
#endif
  Tensor pre_activation = kept;
  if (!kept.defined()) pre_activation = is_gated(activation) ? for_output.temporary({rows, out}, type) : output;
  multiply({Form::forward, x, weights.weight, pre_activation, weights.bias, {}}, for_output);
  activate(activation, operands_in(pre_activation, activation), output, slope ? kept : Tensor());
  return {output, kept};
}

ActivationGradient linear_activation_gradient(const Tensor& d_output, const Tensor& weight, const Tensor& kept,
                                              Activation activation, Keep keep, bool recompute, const Gradient& d_bias,
                                              const Context& context) {
  TORCH_INTERNAL_ASSERT(keep == Keep::pre_activation || (keep == Keep::fastest && !recompute));
  const int64_t rows = kept.size(0), columns = weight.size(1);
  const at::ScalarType type = kept.scalar_type();
  const Tensor d_pre_activation = context.take(kept.sizes(), type);
  const Tensor recomputed = recompute ? context.take({rows, columns}, type) : Tensor();
  const bool slope = holds_slope(kept, activation, keep);
#ifdef WITH_SM90
  if (suits_hopper(d_output, columns, activation, {weight, kept})) {
    const int64_t parts = ceil_div(rows, kernels::FusedGemm::kTileRows);
    const Tensor partials = d_bias ? context.temporary({parts, 1, columns}, at::kFloat) : Tensor();
    const kernels::GemmActivateBackward gemm{fused_gemm(activation, d_output, weight, d_pre_activation, kept, slope),
                                             pointer(recomputed), pointer<float>(partials)};
    gemm.on_cuda(gpu_of(context.device));
    if (d_bias) finish_sums(partials, d_bias);
    return {d_pre_activation, recomputed};
  }
#endif
  // The pass works in place, where one of its results has the shape of the gradient that it reads.
  Tensor d_activated = is_gated(activation) ? recomputed : d_pre_activation;
  if (!d_activated.defined()) d_activated = context.temporary({rows, columns}, type);
  multiply({Form::input_gradient, d_output, weight, d_activated, {}, {}}, context);
  activate_backward(activation, d_activated, operands_in(kept, activation), slope,
                    {operands_in(d_pre_activation, activation), recomputed, d_bias}, context);
  return {d_pre_activation, recomputed};
}

std::string explain_linear_activation(at::Device device, at::ScalarType type, int64_t in, int64_t out,
                                      Activation activation) {
  if (device.is_cpu()) return "torch's GEMM and one pass";
  const char* obstacle = obstacle_to_hopper(device, type, in, out, activation);
  return obstacle ? std::string("cuBLASLt and one pass, since ") + obstacle : "the Hopper GEMM, in its epilogue";
}

}  // namespace engine::ops

#include "ops/hopper_gemm.h"

#include <algorithm>
#include <optional>

#include "ops/column_sums.h"
#include "ops/hopper_plan.h"

namespace engine::ops::hopper {
namespace {

// An fp32 residual is four times the bytes of an output.
constexpr int kDeepestResidual = 4 * kShallow;

bool suits_copy_engine(const Tensor& tensor) {
  return !tensor.defined() || (tensor.dim() == 1 ? is_aligned(tensor.data_ptr()) : has_aligned_rows(tensor));
}

std::optional<Plan> plan_for(const Tensor& a, const Tensor& weight, int64_t columns,
                             std::initializer_list<Tensor> others) {
  const int64_t rows = a.size(0), depth = a.size(1);
  const auto [least, most] = std::minmax({rows, depth, columns});
  if (least == 0 || most > 1 << 30 || obstacle(a.device(), a.scalar_type(), depth, columns)) return std::nullopt;
  if (!is_aligned(a.data_ptr()) || !is_aligned(weight.data_ptr())) return std::nullopt;
  if (!std::all_of(others.begin(), others.end(), suits_copy_engine)) return std::nullopt;
  return Plan(type_of(a), a, weight, columns);
}

}  // namespace

const char* obstacle(at::Device device, at::ScalarType type, int64_t depth, int64_t columns) {
  if (type != at::kHalf && type != at::kBFloat16) return "the Hopper GEMM takes fp16 and bf16";
  if (depth % 8 || columns % 8) return "the Hopper GEMM needs sizes that are multiples of 8";
  return uses_hopper(device) ? nullptr : "the Hopper kernels are off, or this GPU is no Hopper";
}

bool multiply(const Gemm& gemm) {
  if (gemm.form == Gemm::Form::weight_gradient) return false;
  auto plan = plan_for(gemm.a, gemm.b, gemm.output.size(1), {gemm.bias, gemm.addend, gemm.output});
  if (!plan) return false;
  const bool forward = gemm.form == Gemm::Form::forward, adds = gemm.addend.defined();
  if (gemm.output.scalar_type() != gemm.a.scalar_type()) {
    if (!forward || !adds || plan->leaves_gpu_idle() || plan->gemm.depth > kDeepestResidual) return false;
    return plan->run(kernels::GemmResidual{plan->gemm, pointer<float>(gemm.addend), pointer<float>(gemm.output)});
  }
  // A batch of one wave waits for the host, where a pass without any call of cuBLASLt is quicker. In a graph the two
  // are level, but ours takes fewer multiprocessors from the work beside it.
  const double waves = plan->waves(HopperGemm::kShortTile);
  const bool small = plan->gemm.depth <= 4 * kShallow && waves <= 1;
  if (waves < 1. / 8 || (!small && (adds || plan->gemm.depth > kShallow)) || (adds && forward)) return false;

  if (plan->waves(HopperGemm::kLowTile) <= 1) {
    plan->gemm.tile_rows = HopperGemm::kLowTile;
  } else if (!adds) {
    plan->choose_tile();
  }
  return plan->run(
      kernels::PlainGemm{plan->gemm, forward, pointer(gemm.bias), pointer(gemm.addend), matrix(gemm.output)});
}

bool groups_gradients(const Tensor& x) {
  return x.size(0) <= kMostGroupedTokens && !obstacle(x.device(), x.scalar_type(), 0, x.size(1));
}

void weight_gradients(at::ArrayRef<WeightProduct> products, double share, const Context& context) {
  kernels::WeightGradientGemms kernel{};
  std::optional<Plan> plan;
  const auto launch_group = [&] {
    if (!kernel.count) return;
    plan->gpu.multiprocessors = std::max<int>(2, share * plan->gpu.multiprocessors);
    plan->run(kernel), kernel.count = 0;
  };
  for (const auto& [d_output, x, d_weight] : products) {
    const auto is_tied = [into = pointer(d_weight.into)](const auto& other) { return other.d_weight.data == into; };
    if (kernel.count == kernel.kMost || x.size(0) != kernel.tokens ||
        std::any_of(kernel.products, kernel.products + kernel.count, is_tied))
      launch_group();
    if (const auto own = plan_for(d_output, x, x.size(1), {d_weight.into})) {
      plan = own;
      kernel.type = own->gemm.type, kernel.tokens = own->gemm.rows;
      kernel.products[kernel.count++] = {pointer(d_output), pointer(x), own->gemm.depth, own->gemm.columns,
                                         destination(d_weight)};
    } else {
      linear_weight_gradient(d_output, x, d_weight, context);
    }
  }
  launch_group();
}

bool linear_rotation(const Tensor& x, const Linear& weights, const Qkv& qkv, const Attention& attention) {
  if (!can_rotate(attention)) return false;
  auto plan = plan_for(x, weights.weight, qkv.values.size(1), {weights.bias, qkv.values});
  if (!plan || plan->leaves_gpu_idle()) return false;
  plan->choose_tile();
  return plan->run(rotating(plan->gemm, weights.bias, qkv, attention));
}

bool linear_activation(const Tensor& x, const Linear& weights, Activation activation, const Activated& results,
                       bool keep_slope) {
  auto plan = plan_for(x, weights.weight, weights.weight.size(0), {weights.bias, results.output, results.kept});
  if (!plan || plan->leaves_gpu_idle()) return false;
  plan->choose_tile();
  if (is_gated(activation)) {
    const Operands kept = results.kept.defined() ? operands_in(results.kept, activation) : Operands{};
    plan->gemm.columns = results.output.size(1);
    return plan->run(kernels::GemmGate{plan->gemm, activation, pointer(weights.bias), matrix(results.output),
                                       matrix(kept.input), matrix(kept.up)});
  }
  return plan->run(kernels::GemmActivate{plan->gemm, activation, pointer(weights.bias), matrix(results.output),
                                         matrix(results.kept), keep_slope});
}

bool linear_activation_gradient(const Tensor& d_output, const Tensor& weight, Activation activation,
                                const Operands& operands, bool input_is_slope, const ActivationResults& results,
                                const Context& context) {
  const auto& [gradients, output, sums] = results;
  auto plan =
      plan_for(d_output, weight, weight.size(1), {operands.input, operands.up, gradients.input, gradients.up, output});
  if (!plan || plan->leaves_gpu_idle()) return false;
  if (input_is_slope) plan->choose_tile();
  const int64_t parts = ceil_div(plan->gemm.rows, plan->gemm.tile_rows);
  const Tensor partials = sums ? context.temporary({parts, 1, sums.into.numel()}, at::kFloat) : Tensor();
  plan->run(kernels::GemmActivateBackward{plan->gemm, activation, input_is_slope, matrix(operands.input),
                                          matrix(operands.up), matrix(gradients.input), matrix(gradients.up),
                                          matrix(output), pointer<float>(partials)});
  if (sums) finish_sums(partials, sums, context);
  return true;
}

}  // namespace engine::ops::hopper

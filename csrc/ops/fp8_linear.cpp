#include "ops/fp8_linear.h"

#include <ATen/ops/add.h>

#include "ops/column_sums.h"
#include "ops/hopper_plan.h"
#include "support/gemm.h"

namespace engine::ops {
namespace {

using kernels::Fp8Row;

Tensor widened(const Tensor& bytes, Fp8Format format) {
  return bytes.view(format == Fp8Format::e4m3 ? at::kFloat8_e4m3fn : at::kFloat8_e5m2).to(at::kFloat);
}

// a b^T in fp32, without the scales.
Tensor product_on_cpu(const Tensor& a, Fp8Format format, const Tensor& b, const Context& context) {
  const Tensor sums = context.temporary({a.size(0), b.size(0)}, at::kFloat);
  multiply({Gemm::Form::forward, widened(a, format), widened(b, Fp8Format::e4m3), sums}, context);
  return sums;
}

Tensor product_on_cpu(const Fp8& a, const Fp8Weight& weight, const Context& context) {
  const Tensor sums = product_on_cpu(a.bytes, a.format, weight.copy.bytes, context);
  sums.mul_(a.rows.narrow(1, 0, 1).mul(weight.range()->scale));
  return weight.bias.defined() ? sums.add_(weight.bias) : sums;
}

int64_t size_of(const Tensor& bias) { return bias.defined() ? bias.numel() : 0; }

struct Plan : hopper::Plan {
  Plan(const Fp8& a, const Fp8Weight& weight, Transposes& transposes)
      : hopper::Plan(type_of(weight.type), a.bytes, weight.copy.bytes, weight.outputs()), aside(transposes.take()) {
    gemm.fp8 = {pointer<Fp8Row>(a.rows), weight.range(), aside.kernel};
  }

  const Transposes::Waiting aside;
};

}  // namespace

bool bounds_closely(Activation activation) {
  constexpr float kFar = 1000;
  bool linear = false;
  with_curve<float, Family::plain>(activation, [&](auto curve) { linear = curve(kFar).value <= kFar; });
  return linear;
}

Fp8Columns Fp8Linear::columns_of(const Fp8& d_output, const Tensor& input_rows) {
  const int64_t tokens = d_output.bytes.size(0), padded = padded_tokens(tokens);
  const Tensor shares = scratch_.take({padded}, at::kHalf), scale = scratch_.take({1}, at::kFloat);
  launch_on_hopper_or_cpu(
      kernels::ShareScales{tokens, padded, pointer<Fp8Row>(input_rows), pointer<Fp8Row>(d_output.rows),
                           pointer<uint16_t>(shares), pointer<float>(scale)},
      scratch_.device);
  return {transposes_.add(d_output.bytes, padded, scratch_, shares), scale};
}

Fp8 Fp8Linear::estimated(kernels::EstimateScales::Of result, const Tensor& rows, const Fp8Weight& weight,
                         int64_t columns) {
  const int64_t tokens = rows.size(0);
  kernels::EstimateScales kernel{result, tokens, weight.copy.bytes.size(1), pointer<Fp8Row>(rows), weight.range()};
  Fp8 fp8 = Fp8::empty(tokens, columns, kernel.format(), scratch_);
  fp8.fits = scratch_.take({tokens, 2}, at::kBool);
  kernel.into = fp8.matrix().rows, kernel.fits = fp8.estimate().fits;
  return launch_on_hopper_or_cpu(kernel, scratch_.device), fp8;
}

Tensor Fp8Linear::product(const Fp8& a, const Fp8Weight& weight, const Tensor& addend, const Context& context) {
  const bool adds = addend.defined(), forward = a.format == Fp8Format::e4m3;
  Tensor output = context.take({a.bytes.size(0), weight.outputs()}, adds ? addend.scalar_type() : weight.type);
  if (context.device.is_cpu()) {
    transposes_.run();
    const Tensor sums = product_on_cpu(a, weight, context);
    return output.copy_(adds ? sums.add_(addend) : sums);
  }
  const bool wide = output.scalar_type() == at::kFloat;
  // The epilogues add an fp32 residual forward, and a half one backward.
  if (adds && (wide != forward || weight.bias.defined())) {
    return at::add_out(output, addend, product(a, weight, {}, scratch_));
  }
  Plan plan(a, weight, transposes_);
  if (wide) return plan.run(kernels::GemmResidual{plan.gemm, pointer<float>(addend), pointer<float>(output)}), output;
  if (!adds) plan.choose_tile();
  plan.run(kernels::PlainGemm{plan.gemm, forward, pointer(weight.bias), pointer(addend), matrix(output)});
  return output;
}

Tensor Fp8Linear::project_qkv(const Fp8& x, const Fp8Weight& weight, const Attention& attention, const Tensor& unnormed,
                              const Context& context) {
  if (context.device.is_cpu() || !hopper::can_rotate(attention)) {
    const Tensor qkv = product(x, weight, {}, context);
    return norm_and_rotate({qkv, unnormed}, attention), qkv;
  }
  const Tensor qkv = context.take({x.bytes.size(0), weight.outputs()}, weight.type);
  const Plan plan(x, weight, transposes_);
  plan.run(hopper::rotating(plan.gemm, weight.bias, {qkv, unnormed}, attention));
  return qkv;
}

Operand Fp8Linear::linear_activation(const Fp8& x, const Fp8Weight& weight, Activation activation, const Tensor& kept) {
  const bool gated = is_gated(activation), on_cpu = scratch_.device.is_cpu();
  const int64_t tokens = x.bytes.size(0), columns = weight.outputs() / (gated ? 2 : 1);
  Operand output;
  if (gated || on_cpu) output.values = scratch_.take({tokens, columns}, weight.type);
  if (gated) {
    output.fp8 = estimated(kernels::EstimateScales::Of::gated, x.rows, weight, columns);
  } else {
    output.fp8 = Fp8::empty(tokens, columns, Fp8Format::e4m3, scratch_);
    launch_on_hopper_or_cpu(
        kernels::BoundRows{activation, gated, tokens, pointer<Fp8Row>(x.rows), weight.range(), values(weight.bias),
                           size_of(weight.bias), nullptr, nullptr, 0, output.fp8.matrix().rows},
        scratch_.device);
  }
  if (on_cpu) {
    const Tensor pre_activation = product(x, weight, {}, scratch_);
    activate(activation, operands_in(pre_activation, activation), output.values, gated ? Tensor() : kept);
    if (gated && kept.defined()) kept.copy_(pre_activation);
    if (!gated) round_into(output.fp8, output.values);
    return output;
  }
  Plan plan(x, weight, transposes_);
  plan.gemm.columns = columns;
  if (gated) {
    const auto [gate, up] = kept.defined() ? operands_in(kept, activation) : Operands{};
    plan.run(kernels::GemmGate{plan.gemm, activation, pointer(weight.bias), matrix(output.values), matrix(gate),
                               matrix(up), output.fp8.estimate()});
  } else {
    plan.run(kernels::GemmActivate{plan.gemm, activation, pointer(weight.bias), matrix(output.fp8.bytes), matrix(kept),
                                   kept.defined(), output.fp8.matrix().rows});
  }
  return output;
}

Fp8Linear::ActivationGradient Fp8Linear::linear_activation_gradient(const Fp8& d_output, const Fp8Weight& weight,
                                                                    const Activated& forward, bool recompute,
                                                                    const Gradient& d_bias) {
  const Activation activation = forward.activation;
  const bool gated = is_gated(activation);
  const int64_t tokens = forward.kept.size(0), wide = forward.kept.size(1);
  const Operands kept = operands_in(forward.kept, activation);
  const Fp8 d_wide = Fp8::empty(tokens, wide, Fp8Format::e5m2, scratch_);
  const Fp8 recomputed =
      recompute ? Fp8::empty(tokens, kept.input.size(1), Fp8Format::e4m3, scratch_, forward.output_rows) : Fp8();
  launch_on_hopper_or_cpu(
      kernels::BoundRows{activation, gated, tokens, pointer<Fp8Row>(forward.input_rows), forward.weight.range(),
                         values(forward.weight.bias), size_of(forward.weight.bias), pointer<Fp8Row>(d_output.rows),
                         weight.range(), d_output.bytes.size(1), d_wide.matrix().rows},
      scratch_.device);
  if (scratch_.device.is_cpu()) {
    const Tensor d_activated = product(d_output, weight, {}, scratch_);
    const Tensor values = scratch_.take({tokens, wide}, weight.type);
    activate_backward(activation, d_activated, kept, !gated,
                      {operands_in(values, activation), recompute ? d_activated : Tensor(), d_bias}, scratch_);
    round_into(d_wide, values);
    if (recompute) round_into(recomputed, d_activated);
    return {d_wide, recomputed};
  }
  Plan plan(d_output, weight, transposes_);
  if (!gated) plan.choose_tile();
  const int64_t parts = ceil_div(tokens, plan.gemm.tile_rows);
  const Tensor partials = d_bias ? scratch_.temporary({parts, 1, wide}, at::kFloat) : Tensor();
  const Operands gradients = operands_in(d_wide.bytes, activation);
  plan.run(kernels::GemmActivateBackward{
      plan.gemm, activation, !gated, matrix(kept.input), matrix(kept.up), matrix(gradients.input), matrix(gradients.up),
      matrix(recomputed.bytes), pointer<float>(partials), d_wide.matrix().rows, pointer<Fp8Row>(forward.output_rows)});
  if (d_bias) finish_sums(partials, d_bias, scratch_);
  return {d_wide, recomputed};
}

void Fp8Linear::weight_gradient(const Fp8Columns& d_output, const Tensor& input, const Gradient& d_weight) {
  transposes_.run();
  const auto on_gpu = [&](const Tensor& into, const Tensor& addend) {
    const float* scale = pointer<float>(d_output.scale);
    multiply({Gemm::Form::weight_gradient, d_output.bytes, input, into, {}, addend, scale}, scratch_);
  };
  const Tensor& into = d_weight.into;
  // In FP8 cuBLASLt writes only to 16-byte boundaries, which a part of DDP's bucket need not lie on.
  if (into.is_cuda() && is_aligned(into.data_ptr())) return on_gpu(into, d_weight.accumulate ? into : Tensor());
  Tensor sums;
  if (into.is_cuda()) {
    on_gpu(sums = scratch_.temporary(into.sizes(), at::kFloat), {});
  } else {
    sums = product_on_cpu(d_output.bytes, Fp8Format::e5m2, input, scratch_).mul_(d_output.scale);
  }
  d_weight.accumulate ? into.add_(sums) : into.copy_(sums);
}

}  // namespace engine::ops

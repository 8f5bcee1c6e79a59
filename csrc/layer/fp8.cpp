#include "layer/fp8.h"

#include <utility>

namespace engine {

using ops::Fp8Format;

Fp8Forward::Fp8Forward(const LayerConfig& config, const Call& call, const Weights& weights, Fp8Saved* saved,
                       const ops::Context& fresh, const ops::Context& scratch)
    : config_(config),
      call_(call),
      saved_(saved),
      fresh_(fresh),
      scratch_(scratch),
      products_(scratch),
      ranges_(fresh.take({ops::kFp8Weights, 4}, at::kFloat)) {
  std::array<ops::Linear, ops::kFp8Weights> linears;
  for (size_t i = 0; i < linears.size(); ++i) linears[i] = weights.linear(kLinearSteps[i]);
  const auto rounded = ops::rounded(linears, ranges_, scratch);
  for (size_t i = 0; i < linears.size(); ++i) weights_[kLinearSteps[i]] = rounded[i];
  if (saved) saved->ranges = ranges_;
}

ops::Fp8 Fp8Forward::operand(Step step, const ops::Operand& input) {
  const ops::Fp8 fp8 = input.fp8 ? input.fp8 : ops::rounded(input.values, Fp8Format::e4m3, scratch_);
  if (!saved_) return fp8;
  Fp8Saved::OfStep& kept = saved_->of[step];
  kept.rows = fp8.rows;
  if (Fp8Saved::has_input(config_, call_, step)) {
    kept.input = products_.transposed(fp8.bytes, ops::padded_tokens(fp8.bytes.size(0)), fresh_);
  }
  kept.weight = products_.transposed(weights_[step].bytes, weights_[step].bytes.size(0), fresh_);
  return fp8;
}

Fp8Backward::Fp8Backward(const Fp8Saved& saved, at::ScalarType type, const ops::Context& scratch)
    : saved_(saved), scratch_(scratch), products_(scratch) {
  const auto* range = ops::pointer<kernels::Fp8Range>(saved.ranges);
  for (const Step step : kLinearSteps) weights_[step] = {saved.of[step].weight, range++, type, {}};
}

ops::Operand Fp8Backward::received(Step step, ops::Operand d_output, const ops::Gradient& d_weight) {
  if (!d_output.fp8) d_output.fp8 = ops::rounded(d_output.values, Fp8Format::e5m2, scratch_);
  const Fp8Saved::OfStep& kept = saved_.of[step];
  if (d_weight) waiting_[step] = {products_.columns_of(d_output.fp8, kept.rows), kept.input, d_weight};
  return d_output;
}

ops::Fp8Linear::ActivationGradient Fp8Backward::activation_gradient(const ops::Fp8& d_fed, Activation activation,
                                                                    const Tensor& kept, bool recompute,
                                                                    const ops::Gradient& d_bias) {
  return products_.linear_activation_gradient(
      d_fed, weights_[kOutput],
      {activation, kept, saved_.of[kIntermediate].rows, saved_.of[kOutput].rows, weights_[kIntermediate].range},
      recompute, d_bias);
}

void Fp8Backward::supply(Step step, const ops::Operand& input) {
  Waiting& product = waiting_[step];
  if (!product.d_weight || product.input.defined()) return;
  const ops::Fp8 fp8 =
      input.fp8 ? input.fp8 : ops::rounded(input.values, Fp8Format::e4m3, scratch_, saved_.of[step].rows);
  product.input = products_.transposed(fp8.bytes, product.d_output.bytes.size(1), scratch_);
}

void Fp8Backward::finish() {
  for (const Step step : kLinearSteps) {
    const auto [d_output, input, d_weight] = std::exchange(waiting_[step], {});
    if (d_weight) products_.weight_gradient(d_output, input, d_weight);
  }
}

}  // namespace engine

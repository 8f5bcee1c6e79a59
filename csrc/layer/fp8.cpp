#include "layer/fp8.h"

#include <utility>

namespace engine {

using ops::Fp8Format;

Fp8Forward::Fp8Forward(const LayerConfig& config, const Call& call, const Weights& weights, Fp8Saved* saved,
                       const ops::Context& fresh, const ops::Context& scratch)
    : config_(config), call_(call), saved_(saved), fresh_(fresh), scratch_(scratch), products_(scratch) {
  std::vector<Tensor> unrounded;
  for (const Step step : kLinearSteps) {
    if (!weights.fp8_copy(step)) unrounded.push_back(weights.linear(step).weight);
  }
  const std::vector<ops::Fp8Copy> rounded = ops::rounded(unrounded, scratch);
  auto next = rounded.begin();
  for (const Step step : kLinearSteps) {
    const std::optional<ops::Fp8Copy>& copy = weights.fp8_copy(step);
    weights_[step] = {copy ? *copy : *next++, call.type, weights.linear(step).bias};
  }
}

ops::Fp8 Fp8Forward::estimate_activated() {
  using Of = kernels::EstimateScales::Of;
  const bool is_linear = !is_gated(config_.activation) && ops::bounds_closely(config_.activation);
  return products_.estimated(is_linear ? Of::activated : Of::gated, input_rows_, weights_[kIntermediate],
                             config_.intermediate_size);
}

ops::Fp8 Fp8Forward::operand(Step step, const ops::Operand& input) {
  const ops::Fp8 fp8 = ops::rounded(input, Fp8Format::e4m3, scratch_);
  input_rows_ = fp8.rows;
  if (!saved_) return fp8;
  Fp8Saved::OfStep& kept = saved_->of[step];
  kept.rows = fp8.rows;
  if (Fp8Saved::has_input(config_, call_, step)) {
    kept.input = products_.transposed(fp8.bytes, ops::padded_tokens(fp8.bytes.size(0)), fresh_);
  }
  const auto& [bytes, range] = weights_[step].copy;
  kept.weight = {products_.transposed(bytes, bytes.size(0), fresh_), range};
  return fp8;
}

Fp8Backward::Fp8Backward(const Fp8Saved& saved, const Weights& weights, at::ScalarType type,
                         const ops::Context& scratch)
    : saved_(saved), scratch_(scratch), products_(scratch), intermediate_bias_(weights.linear(kIntermediate).bias) {
  for (const Step step : kLinearSteps) weights_[step] = {saved.of[step].weight, type, {}};
}

ops::Operand Fp8Backward::received(Step step, ops::Operand d_output, const ops::Gradient& d_weight) {
  d_output.fp8 = ops::rounded(d_output, Fp8Format::e5m2, scratch_);
  const Fp8Saved::OfStep& kept = saved_.of[step];
  if (d_weight) waiting_[step] = {products_.columns_of(d_output.fp8, kept.rows), kept.input, d_weight};
  return d_output;
}

ops::Fp8Linear::ActivationGradient Fp8Backward::activation_gradient(const ops::Fp8& d_fed, Activation activation,
                                                                    const Tensor& kept, bool recompute,
                                                                    const ops::Gradient& d_bias) {
  return products_.linear_activation_gradient(d_fed, weights_[kOutput],
                                              {activation,
                                               kept,
                                               saved_.of[kIntermediate].rows,
                                               saved_.of[kOutput].rows,
                                               {weights_[kIntermediate].copy, kept.scalar_type(), intermediate_bias_}},
                                              recompute, d_bias);
}

ops::Fp8 Fp8Backward::room_for_input(Step step) const {
  const Tensor& rows = saved_.of[step].rows;
  if (rows.is_cpu() || !waiting_[step].d_weight) return {};  // on the CPU, `supply` rounds it
  return ops::Fp8::empty(rows.size(0), weights_[step].outputs(), Fp8Format::e4m3, scratch_, rows);
}

void Fp8Backward::supply(Step step, const ops::Operand& input) {
  Waiting& product = waiting_[step];
  if (!product.d_weight || product.input.defined()) return;
  const ops::Fp8 fp8 = ops::rounded(input, Fp8Format::e4m3, scratch_, saved_.of[step].rows);
  product.input = products_.transposed(fp8.bytes, product.d_output.bytes.size(1), scratch_);
}

void Fp8Backward::finish() {
  for (const Step step : kLinearSteps) {
    const auto [d_output, input, d_weight] = std::exchange(waiting_[step], {});
    if (d_weight) products_.weight_gradient(d_output, input, d_weight);
  }
}

}  // namespace engine

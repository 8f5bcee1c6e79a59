// A pass's products in FP8, by the step of their linear op.
#pragma once

#include "layer/saved.h"
#include "layer/weights.h"
#include "ops/fp8_linear.h"

namespace engine {

class Fp8Forward {
 public:
  // `saved` is null where no backward follows.
  Fp8Forward(const LayerConfig& config, const Call& call, const Weights& weights, Fp8Saved* saved,
             const ops::Context& fresh, const ops::Context& scratch);

  Tensor linear(Step step, const ops::Operand& input, const Tensor& addend, const ops::Context& context) {
    return products_.product(operand(step, input), weights_[step], addend, context);
  }
  Tensor project_qkv(const ops::Operand& input, const ops::Attention& attention, const Tensor& unnormed,
                     const ops::Context& context) {
    return products_.project_qkv(operand(kQkv, input), weights_[kQkv], attention, unnormed, context);
  }
  // Room for the output of the attention, or of the activation, that follows the last product.
  ops::Fp8 estimate_attended() {
    return products_.estimated(kernels::EstimateScales::Of::attended, input_rows_, weights_[kQkv],
                               config_.attention_shape().q_width());
  }
  ops::Fp8 estimate_activated();
  ops::Operand linear_activation(const ops::Operand& input, const Tensor& kept) {
    return products_.linear_activation(operand(kIntermediate, input), weights_[kIntermediate], config_.activation,
                                       kept);
  }

 private:
  // The input in FP8. The product that follows writes what backward needs of it and of the weight.
  ops::Fp8 operand(Step step, const ops::Operand& input);

  const LayerConfig& config_;
  const Call& call_;
  Fp8Saved* const saved_;
  const ops::Context &fresh_, &scratch_;
  ops::Fp8Linear products_;
  std::array<ops::Fp8Weight, kSteps> weights_;
  Tensor input_rows_;  // of the last product
};

class Fp8Backward {
 public:
  Fp8Backward(const Fp8Saved& saved, const Weights& weights, at::ScalarType type, const ops::Context& scratch);

  // The gradient of the op's output, with its FP8 form. The next product prepares it for the weight's gradient.
  ops::Operand received(Step step, ops::Operand d_output, const ops::Gradient& d_weight);

  Tensor through(Step step, const ops::Fp8& d_output, const Tensor& addend, const ops::Context& context) {
    return products_.product(d_output, weights_[step], addend, context);
  }
  ops::Fp8Linear::ActivationGradient activation_gradient(const ops::Fp8& d_fed, Activation activation,
                                                         const Tensor& kept, bool recompute,
                                                         const ops::Gradient& d_bias);

  // Room for the gradient of what the attention, or the activation, before the op `step` has read.
  ops::Fp8 estimate_gradient(Step step, const ops::Fp8& d_output, int64_t columns) {
    return products_.estimated(kernels::EstimateScales::Of::gradient, d_output.rows, weights_[step], columns);
  }

  // Room for the op's input with forward's scales, for a kernel that recomputes it. Empty where `supply` reads none.
  ops::Fp8 room_for_input(Step step) const;

  // The op's input, which is read only if forward did not keep its FP8 form.
  void supply(Step step, const ops::Operand& input);

  // The gradients of the weights whose ops have `received` theirs.
  void finish();

 private:
  struct Waiting {
    ops::Fp8Columns d_output;
    Tensor input;
    ops::Gradient d_weight;
  };

  const Fp8Saved& saved_;
  const ops::Context& scratch_;
  ops::Fp8Linear products_;
  const Tensor intermediate_bias_;
  std::array<ops::Fp8Weight, kSteps> weights_;
  std::array<Waiting, kSteps> waiting_;
};

}  // namespace engine

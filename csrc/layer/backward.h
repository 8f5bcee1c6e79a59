#pragma once

#include "layer/fp8.h"
#include "layer/pass.h"
#include "layer/weight_gradients.h"
#include "layer/weight_products.h"

namespace engine {

// Under an fp32 residual, the first GEMMs of a backward read the output's gradient in the compute type, or in FP8. The
// layer above can write that copy as it writes the gradient, which saves a pass.
struct BackwardRequest {
  Tensor d_output;
  Tensor output;  // read only by a post-LN layer under normalize_invertible
  Saved saved;
  bool input_wanted;
  GradientRequest weights;
  ops::Operand d_output_rounded;  // may be empty
  std::optional<ops::Forms> rounded_wanted;
};

struct BackwardResult {
  Tensor d_x, d_bias;  // undefined unless wanted
  std::vector<Tensor> d_parameters;
  ops::Operand d_x_rounded;  // may be empty even if wanted
};

class Backward : Pass {
 public:
  Backward(const Pass::Setting& setting, BackwardRequest& request);

  BackwardResult run();

 private:
  // The two halves. The first gives the gradient of the norm between the blocks.
  Tensor feed_forward_gradient();
  void attention_gradient(Tensor d_middle);

  // The gradient of the activation's input, and its output where that is to be recomputed.
  std::pair<ops::Operand, ops::Operand> activation_gradient(const ops::Operand& d_fed, bool recompute);
  // Of the QKV product, recomputed where forward dropped it.
  ops::Operand qkv_input();
  void input_gradient(const ops::Operand& d_qkv, const Tensor& d_residual);

  // For the linear op `step` and its adapters, from the gradient of its output.
  bool reads_input(Step step) const { return d[step].weight || d_adapters.are_wanted(step); }
  ops::Operand received(Step step, const ops::Operand& d_output);
  Tensor through(Step step, const ops::Operand& d_output, const Tensor& addend, const ops::Context& context);
  void add_weight_gradient(Step step, const ops::Operand& d_output, const ops::Operand& input);

  BackwardRequest& request;
  Saved& saved = request.saved;
  const Tensor d_output;
  WeightGradients d;
  AdapterGradients d_adapters;
  ops::WeightProducts weight_products;
  std::optional<Fp8Backward> fp8;
  BackwardResult result;
};

}  // namespace engine

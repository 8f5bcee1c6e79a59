#include "layer/backward.h"

namespace engine {

Backward::Backward(const Pass::Setting& setting, BackwardRequest given)
    : Pass(setting),
      request(std::move(given)),
      d_output(matrix(request.d_output)),
      d(call.parameters, layout, request.weights, call.type, fresh),
      d_adapters(adapters, call.parameters, request.weights, fresh),
      weight_products(saved.attention_norm.output, scratch) {
  if (config.pre_layer_norm) {
    saved.outer_norm.sum = x;
  } else if (config.normalize_invertible) {
    saved.outer_norm.output = matrix(request.output);
  }
}

BackwardResult Backward::run() {
  attention_gradient(feed_forward_gradient());
  weight_products.finish();
  sums.finish();
  d_adapters.extract(d, converter);
  result.d_parameters = d.finish(converter);
  converter.run();
  result.d_x = request.input_wanted ? result.d_x.view(call.x.sizes()) : Tensor();
  return std::move(result);
}

Tensor Backward::feed_forward_gradient() {
  std::optional<Scope> block;
  if (!weight_products.waits()) block.emplace(lease);
  ops::SumGradients d_sum;
  if (!config.pre_layer_norm) {
    d_sum = ops::dropout_add_norm_gradient(d_output, {}, saved.outer_norm, weights.norm(kOuterNorm), output_dropout,
                                           {d[kOuterNorm].weight, d[kOuterNorm].bias, d[kOutput].bias}, scratch);
  } else if (request.d_output_rounded.defined()) {
    d_sum.d_input = request.d_output_rounded;
  } else {
    d_sum.d_input = ops::dropout_add_gradient(d_output, call.type, output_dropout, d[kOutput].bias, scratch);
  }
  const Tensor& d_fed = d_sum.d_input;
  const bool recompute = config.recomputes_activation() && reads_input(kOutput);
  const auto [d_wide, recomputed] = activation_gradient(d_fed, recompute);
  add_weight_gradient(kOutput, d_fed, recompute ? recomputed : saved.activated.output);
  add_weight_gradient(kIntermediate, d_wide, saved.attention_norm.output);
  return through(kIntermediate, d_wide, d_sum.d_residual, fresh);
}

ops::ActivationGradient Backward::activation_gradient(const Tensor& d_fed, bool recompute) {
  const Tensor& kept = saved.activated.kept;
  const Activation activation = config.activation;
  if (fuses_activation_gradient) {
    return ops::linear_activation_gradient(d_fed, weights.linear(kOutput).weight, kept, activation, keep, recompute,
                                           d[kIntermediate].bias, scratch);
  }
  const Tensor d_activated = ops::dropped(through(kOutput, d_fed, {}, scratch), activation_dropout, scratch);
  const Tensor d_wide = scratch.take(kept.sizes(), call.type), recomputed = recompute ? d_activated : Tensor();
  ops::activate_backward(activation, d_activated, ops::operands_in(kept, activation), false,
                         {ops::operands_in(d_wide, activation), recomputed, d[kIntermediate].bias}, scratch);
  return {d_wide, recompute ? ops::dropped(recomputed, activation_dropout, scratch) : Tensor()};
}

void Backward::attention_gradient(Tensor d_middle) {
  const auto [d_residual, d_projected] = ops::dropout_add_norm_gradient(
      d_middle, config.pre_layer_norm ? d_output : Tensor(), saved.attention_norm, weights.norm(kAttentionNorm),
      attention_output_dropout, {d[kAttentionNorm].weight, d[kAttentionNorm].bias, d[kAttentionOutput].bias}, scratch);
  d_middle.reset();
  add_weight_gradient(kAttentionOutput, d_projected, saved.attended.output);
  const bool normed = config.has_input_norm();
  const bool below_qkv = request.input_wanted || (normed && (d[kOuterNorm].weight || d[kOuterNorm].bias));
  if (!below_qkv && !reads_input(kQkv) && !d[kQkv].bias && !call.bias_is_learned) return;

  const auto [d_qkv, d_bias] =
      ops::attention_gradient(through(kAttentionOutput, d_projected, {}, scratch), saved.qkv, saved.attended, attention,
                              call.bias_is_learned, d[kQkv].bias, scratch);
  result.d_bias = d_bias;
  if (reads_input(kQkv)) {
    if (normed && config.normalize_invertible) {
      saved.outer_norm = ops::layer_norm(x, weights.norm(kOuterNorm), call.type, scratch);
    }
    add_weight_gradient(kQkv, d_qkv, normed ? saved.outer_norm.output : rounded_input(scratch));
  }
  if (below_qkv) input_gradient(d_qkv, d_residual);
}

void Backward::input_gradient(const Tensor& d_qkv, const Tensor& d_residual) {
  if (!config.has_input_norm()) {
    result.d_x = through(kQkv, d_qkv, d_residual, fresh);
    return;
  }
  const ops::SumGradients d_sum = ops::dropout_add_norm_gradient(
      through(kQkv, d_qkv, {}, scratch), d_residual, saved.outer_norm, weights.norm(kOuterNorm), {},
      {d[kOuterNorm].weight, d[kOuterNorm].bias, {}, request.rounded_wanted}, fresh);
  result.d_x = d_sum.d_residual, result.d_x_rounded = d_sum.d_input;
}

Tensor Backward::through(Step step, const Tensor& d_output, const Tensor& addend, const ops::Context& context) {
  return ops::linear_input_gradient(d_output, weights.linear(step).weight, d_adapters.through(step, d_output, addend),
                                    context);
}

void Backward::add_weight_gradient(Step step, const Tensor& d_output, const Tensor& input) {
  weight_products.add(d_output, input, d[step].weight);
  d_adapters.add_products(step, d_output, input, saved.low[step], weight_products);
}

}  // namespace engine

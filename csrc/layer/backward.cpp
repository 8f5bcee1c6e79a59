#include "layer/backward.h"

namespace engine {

Backward::Backward(const Pass::Setting& setting, BackwardRequest& request)
    : Pass(setting, !setting.call.fp8),
      request(request),
      d_output(matrix(request.d_output)),
      d(call.parameters, layout, request.weights, call.type, fresh),
      d_adapters(adapters, call.parameters, request.weights, fresh),
      weight_products(saved.attended.output, call.fp8, scratch) {
  if (call.fp8) fp8.emplace(saved.fp8, weights, call.type, scratch);
  if (config.pre_layer_norm) {
    saved.outer_norm.sum = x;
  } else if (config.normalize_invertible) {
    saved.outer_norm.output = matrix(request.output);
  }
}

BackwardResult Backward::run() {
  attention_gradient(feed_forward_gradient());
  if (fp8) fp8->finish();
  sums.finish();
  weight_products.finish();
  d_adapters.extract(d, converter);
  result.d_parameters = d.finish(converter);
  converter.run();
  result.d_x = request.input_wanted ? result.d_x.view(call.x.sizes()) : Tensor();
  return std::move(result);
}

Tensor Backward::feed_forward_gradient() {
  std::optional<Scope> block;
  if (!weight_products.waits()) block.emplace(lease);
  const ops::Forms forms = call.forms_of_gradient(kOutput);
  ops::Operand d_fed = std::move(request.d_output_rounded);
  Tensor d_residual;
  if (!config.pre_layer_norm) {
    const ops::SumGradients d_sum = ops::dropout_add_norm_gradient(
        d_output, {}, saved.outer_norm, weights.norm(kOuterNorm), output_dropout,
        {d[kOuterNorm].weight, d[kOuterNorm].bias, d[kOutput].bias, true, forms}, scratch);
    d_fed = d_sum.operand(), d_residual = d_sum.d_residual;
  } else if (!d_fed.values.defined() && !d_fed.fp8) {
    d_fed = ops::dropout_add_gradient(d_output, call.type, output_dropout, d[kOutput].bias, forms, scratch);
  }
  d_fed = received(kOutput, d_fed);
  const bool recompute = config.recomputes_activation() && reads_input(kOutput);
  auto [d_wide, recomputed] = activation_gradient(d_fed, recompute);
  d_wide = received(kIntermediate, d_wide);
  add_weight_gradient(kOutput, d_fed, recompute ? recomputed : ops::Operand{saved.activated.output});
  add_weight_gradient(kIntermediate, d_wide, {saved.attention_norm.output});
  const Tensor d_middle = through(kIntermediate, d_wide, d_residual, fresh);
  if (fp8) fp8->finish();
  return d_middle;
}

std::pair<ops::Operand, ops::Operand> Backward::activation_gradient(const ops::Operand& d_fed, bool recompute) {
  const Tensor& kept = saved.activated.kept;
  const Activation activation = config.activation;
  const ops::Gradient& d_bias = d[kIntermediate].bias;
  if (fuses_activation_gradient && fp8) {
    const auto [d_wide, recomputed] = fp8->activation_gradient(d_fed.fp8, activation, kept, recompute, d_bias);
    return {{{}, d_wide}, {{}, recomputed}};
  }
  if (fuses_activation_gradient) {
    const auto [d_wide, recomputed] = ops::linear_activation_gradient(
        d_fed.values, weights.linear(kOutput).weight, kept, activation, keep, recompute, d_bias, scratch);
    return {{d_wide}, {recomputed}};
  }
  const Tensor d_activated = through(kOutput, d_fed, {}, scratch);
  ops::Operand d_wide{scratch.take(kept.sizes(), call.type)}, recomputed{recompute ? d_activated : Tensor()};
  if (fp8) d_wide.fp8 = fp8->estimate_gradient(kOutput, d_fed.fp8, kept.size(1));
  if (fp8 && recompute) recomputed.fp8 = fp8->room_for_input(kOutput);
  ops::activate_backward(activation, d_activated, ops::operands_in(kept, activation), false,
                         {ops::operands_in(d_wide.values, activation), recomputed.values, d_bias}, scratch,
                         {activation_dropout, recomputed.fp8.estimate(), d_wide.fp8.estimate()});
  return {d_wide, recomputed};
}

void Backward::attention_gradient(Tensor d_middle) {
  const ops::SumGradients d_sum =
      ops::dropout_add_norm_gradient(d_middle, config.pre_layer_norm ? d_output : Tensor(), saved.attention_norm,
                                     weights.norm(kAttentionNorm), attention_output_dropout,
                                     {d[kAttentionNorm].weight, d[kAttentionNorm].bias, d[kAttentionOutput].bias, true,
                                      call.forms_of_gradient(kAttentionOutput)},
                                     scratch);
  d_middle.reset();
  const ops::Operand d_projected = received(kAttentionOutput, d_sum.operand());
  if (reads_input(kAttentionOutput))
    add_weight_gradient(kAttentionOutput, d_projected, {picked(saved.attended.output, scratch)});
  const bool normed = config.has_input_norm();
  const bool below_qkv = request.input_wanted || (normed && (d[kOuterNorm].weight || d[kOuterNorm].bias));
  const ops::AttentionWanted wanted{call.bias_is_learned, d[kQkv].bias, d[kQkNorm].weight, d[kPositions].weight};
  if (!below_qkv && !reads_input(kQkv) && !wanted.any()) return;

  const ops::Fp8 rounded = fp8 && attention.rounds_gradient() && !call.rows.defined()
                               ? fp8->estimate_gradient(kAttentionOutput, d_projected.fp8, attention.shape.qkv_width())
                               : ops::Fp8();
  const Tensor d_attended = spread(through(kAttentionOutput, d_projected, {}, scratch), scratch);
  const auto [d_attention, d_bias] =
      ops::attention_gradient(d_attended, saved.qkv, saved.attended, attention, wanted, scratch, rounded.estimate());
  result.d_bias = d_bias;
  const ops::Operand d_qkv = received(kQkv, {d_attention, rounded});
  if (reads_input(kQkv) && !saved.fp8.of[kQkv].input.defined()) add_weight_gradient(kQkv, d_qkv, qkv_input());
  if (below_qkv) input_gradient(d_qkv, spread(d_sum.d_residual, scratch));
}

ops::Operand Backward::qkv_input() {
  if (!config.has_input_norm()) return {rounded_input(scratch)};
  if (config.normalize_invertible) {
    ops::Norm norm = weights.norm(kOuterNorm);
    // Both, as in forward: FP8 alone is rounded from fp32, and could come to other scales than those that were kept.
    if (fp8 && d[kQkv].weight) norm.forms = ops::Forms::both;
    saved.outer_norm = ops::layer_norm(x, norm, call.type, scratch);
  }
  return saved.outer_norm.operand();
}

void Backward::input_gradient(const ops::Operand& d_qkv, const Tensor& d_residual) {
  if (!config.has_input_norm()) {
    result.d_x = through(kQkv, d_qkv, d_residual, fresh);
    return;
  }
  const std::optional<ops::Forms> forms = request.rounded_wanted;
  const ops::SumGradients d_sum = ops::dropout_add_norm_gradient(
      through(kQkv, d_qkv, {}, scratch), d_residual, saved.outer_norm, weights.norm(kOuterNorm), {},
      {d[kOuterNorm].weight, d[kOuterNorm].bias, {}, forms.has_value(), forms.value_or(ops::Forms::values)}, fresh);
  result.d_x = d_sum.d_residual, result.d_x_rounded = d_sum.operand();
}

ops::Operand Backward::received(Step step, const ops::Operand& d_output) {
  return fp8 ? fp8->received(step, d_output, d[step].weight) : d_output;
}

Tensor Backward::through(Step step, const ops::Operand& d_output, const Tensor& addend, const ops::Context& context) {
  const Tensor others = d_adapters.through(step, d_output.values, addend);
  return fp8 ? fp8->through(step, d_output.fp8, others, context)
             : ops::linear_input_gradient(d_output.values, weights.linear(step).weight, others, context);
}

void Backward::add_weight_gradient(Step step, const ops::Operand& d_output, const ops::Operand& input) {
  fp8 ? fp8->supply(step, input) : weight_products.add(d_output.values, input.values, d[step].weight);
  d_adapters.add_products(step, d_output.values, input.values, saved.low[step], weight_products);
}

}  // namespace engine

#include "layer/forward_ops.h"

#include "ops/qkv.h"

namespace engine {

ForwardOps::ForwardOps(const Setting& setting, bool for_backward) : Pass(setting), for_backward(for_backward) {
  if (call.fp8) fp8.emplace(config, call, weights, for_backward ? &saved.fp8 : nullptr, fresh, scratch);
}

ops::Operand ForwardOps::input() {
  const bool is_handed_over = call.handover && call.handover->output.is_same(call.x);
  return {rounded_input(scratch), is_handed_over ? call.handover->fp8 : ops::Fp8()};
}

ops::Operand ForwardOps::input_norm() {
  saved.outer_norm = ops::layer_norm(x, norm_of(kOuterNorm), call.type, kept());
  return saved.outer_norm.operand();
}

Tensor ForwardOps::project_qkv(const ops::Operand& input) {
  ops::Qkv& qkv = saved.qkv;
  if (config.qk_norm && for_backward) qkv.unnormed = fresh.take({x.size(0), attention.shape.qk_width()}, call.type);
  if (adapters.are_on(kQkv)) {
    qkv.values = project(kQkv, input, kept());
    ops::norm_and_rotate(qkv, attention);
  } else if (fp8) {
    qkv.values = fp8->project_qkv(input, attention, qkv.unnormed, kept());
  } else {
    qkv.values = ops::project_qkv(input.values, weights.linear(kQkv), attention, qkv.unnormed, kept());
  }
  return qkv.values;
}

ops::Operand ForwardOps::attend(const Tensor& qkv) {
  const bool rounds = fp8 && attention.rounds_output() && !call.rows.defined();
  const ops::Fp8 rounded = rounds ? fp8->estimate_attended() : ops::Fp8();
  saved.attended = ops::attention(qkv, attention, kept(), rounded.estimate());
  return {picked(saved.attended.output, scratch), rounded};
}

ops::Operand ForwardOps::project_activate(const ops::Operand& input) {
  const ops::Context& for_output = for_backward && !config.recomputes_activation() ? fresh : scratch;
  ops::Activated& activated = saved.activated;
  if (fp8 && fuses_activation_gradient) {
    if (for_backward) activated.kept = fresh.take({picked_tokens(), config.pre_activation_size()}, call.type);
    return fp8->linear_activation(input, activated.kept);
  }
  if (fp8 || adapters.are_on(kIntermediate)) {
    activated = {for_output.take({picked_tokens(), config.intermediate_size}, call.type),
                 project(kIntermediate, input, fresh)};
    const ops::Fp8 rounded = fp8 ? fp8->estimate_activated() : ops::Fp8();
    ops::activate(config.activation, ops::operands_in(activated.kept, config.activation), activated.output, {},
                  {activation_dropout, rounded.estimate()});
    return {activated.output, rounded};
  }
  activated = ops::linear_activation(input.values, weights.linear(kIntermediate), config.activation,
                                     for_backward ? keep : ops::Keep::nothing,
                                     activation_dropout.key ? scratch : for_output, fresh);
  activated.output = ops::dropped(activated.output, activation_dropout, for_output);
  return {activated.output};
}

Tensor ForwardOps::project_add(Step step, const ops::Operand& input, const Tensor& residual) {
  return join(step, input, residual, {}).sum;
}

ops::Normed ForwardOps::project_add_norm(Step step, const ops::Operand& input, const Tensor& residual, Step norm) {
  return (norm == kOuterNorm ? saved.outer_norm : saved.attention_norm) = join(step, input, residual, norm_of(norm));
}

ForwardResult ForwardOps::finish(const Tensor& rows) {
  const Tensor output = call.rows.defined() ? rows : rows.view(call.x.sizes());
  if (call.handover && !config.pre_layer_norm) *call.handover = {output, saved.outer_norm.fp8};
  if (!for_backward) return {output, {}};
  saved.drop_unneeded(config);
  return {output, std::move(saved)};
}

ops::Norm ForwardOps::norm_of(Step step) const {
  ops::Norm norm = weights.norm(step);
  const bool ends_layer = step == kOuterNorm && !config.pre_layer_norm;
  if (!fp8 || (ends_layer && !call.handover)) return norm;
  const Step reader = step == kOuterNorm ? kQkv : kIntermediate;
  const bool nothing_else_reads = config.pre_layer_norm && Fp8Saved::has_input(config, call, reader);
  norm.forms = nothing_else_reads ? ops::Forms::fp8 : ops::Forms::both;
  return norm;
}

Tensor ForwardOps::project(Step step, const ops::Operand& input, const ops::Context& context) {
  const auto linear = [&](const ops::Context& into) {
    return fp8 ? fp8->linear(step, input, {}, into) : ops::linear(input.values, weights.linear(step), into);
  };
  if (!adapters.are_on(step)) return linear(context);
  saved.low[step] = adapters.lowered(step, input.values, fresh);
  return adapters.added(step, saved.low[step], linear(fresh), context);
}

ops::Normed ForwardOps::join(Step step, const ops::Operand& input, const Tensor& residual, const ops::Norm& norm) {
  const Dropout& dropout = step == kOutput ? output_dropout : attention_output_dropout;
  const ops::Linear linear = weights.linear(step);
  // Where the sum is written anyway and nothing comes between, the GEMM adds the residual behind its arithmetic.
  const bool adds = config.pre_layer_norm && (!fp8 || config.fp32_residual);
  if (adds && !dropout.key && !linear.bias.defined() && !adapters.are_on(step)) {
    const Tensor sum =
        fp8 ? fp8->linear(step, input, residual, fresh) : ops::linear_add(input.values, linear.weight, residual, fresh);
    return norm.scale.defined() ? ops::layer_norm(sum, norm, call.type, fresh) : ops::Normed{sum};
  }
  const bool keep_sum = config.pre_layer_norm || (for_backward && !config.normalize_invertible);
  return ops::dropout_add_norm(project(step, input, scratch), residual, norm, dropout, keep_sum, fresh);
}

}  // namespace engine

#include "layer/forward.h"

#include "ops/rotary.h"

namespace engine {

ForwardResult Forward::run(bool for_backward) {
  const bool pre = config.pre_layer_norm, keep_sums = for_backward && !config.normalize_invertible;
  if (call.fp8) fp8.emplace(config, call, weights, for_backward ? &saved.fp8 : nullptr, fresh, scratch);
  {
    const Scope attention_block(lease);
    const ops::Operand attended = attend(for_backward);
    saved.attention_norm = join(kAttentionOutput, attended, attention_output_dropout, x,
                                norm_before(kAttentionNorm, kIntermediate), pre || keep_sums);
  }
  const ops::Operand activated = activate(for_backward);
  const ops::Normed& middle = saved.attention_norm;
  Tensor output;
  if (pre) {
    output = join(kOutput, activated, output_dropout, middle.sum, {}, true).sum;
  } else {
    const ops::Norm norm = call.handover ? norm_before(kOuterNorm, kQkv) : weights.norm(kOuterNorm);
    saved.outer_norm = join(kOutput, activated, output_dropout, middle.output, norm, keep_sums);
    output = saved.outer_norm.output;
  }
  output = output.view(call.x.sizes());
  if (call.handover && !pre) *call.handover = {output, saved.outer_norm.fp8};

  (pre ? saved.outer_norm.sum : saved.outer_norm.output).reset();
  if (!keep_sums) saved.outer_norm.output.reset(), saved.attention_norm.sum.reset();
  if (config.recomputes_activation() || saved.fp8.of[kOutput].input.defined()) saved.activated.output.reset();
  if (saved.fp8.of[kQkv].input.defined()) saved.outer_norm.output.reset();
  if (saved.fp8.of[kIntermediate].input.defined()) saved.attention_norm.output.reset();
  return {std::move(output), for_backward ? std::move(saved) : Saved{}};
}

ops::Operand Forward::attend(bool for_backward) {
  const ops::Context& kept = for_backward ? fresh : scratch;
  if (config.has_input_norm()) saved.outer_norm = ops::layer_norm(x, norm_before(kOuterNorm, kQkv), call.type, kept);
  const ops::Fp8 handed = call.handover && call.handover->output.is_same(call.x) ? call.handover->fp8 : ops::Fp8();
  const ops::Operand input =
      config.has_input_norm() ? saved.outer_norm.operand() : ops::Operand{rounded_input(scratch), handed};
  if (adapters.are_on(kQkv)) {
    ops::rotate(saved.qkv = project(kQkv, input, kept), attention);
  } else if (fp8) {
    saved.qkv = fp8->project_qkv(input, attention, kept);
  } else {
    saved.qkv = ops::project_qkv(input.values, weights.linear(kQkv), attention, kept);
  }
  const ops::Fp8 rounded = fp8 && attention.rounds_output() ? fp8->guess_attended() : ops::Fp8();
  saved.attended = ops::attention(saved.qkv, attention, kept, rounded.guess());
  return {saved.attended.output, rounded};
}

ops::Operand Forward::activate(bool for_backward) {
  const ops::Context& kept = for_backward && !config.recomputes_activation() ? fresh : scratch;
  const ops::Operand input = saved.attention_norm.operand();
  ops::Activated& activated = saved.activated;
  if (fp8 && fuses_activation_gradient) {
    if (for_backward) activated.kept = fresh.take({x.size(0), config.pre_activation_size()}, call.type);
    return fp8->linear_activation(input, activated.kept);
  }
  if (fp8 || adapters.are_on(kIntermediate)) {
    activated = {kept.take({x.size(0), config.intermediate_size}, call.type), project(kIntermediate, input, fresh)};
    const ops::Fp8 rounded = fp8 ? fp8->guess_activated() : ops::Fp8();
    ops::activate(config.activation, ops::operands_in(activated.kept, config.activation), activated.output, {},
                  {activation_dropout, rounded.guess()});
    return {activated.output, rounded};
  }
  activated =
      ops::linear_activation(input.values, weights.linear(kIntermediate), config.activation,
                             for_backward ? keep : ops::Keep::nothing, activation_dropout.key ? scratch : kept, fresh);
  activated.output = ops::dropped(activated.output, activation_dropout, kept);
  return {activated.output};
}

ops::Norm Forward::norm_before(Step step, Step reader) const {
  ops::Norm norm = weights.norm(step);
  const bool nothing_else_reads = config.pre_layer_norm && Fp8Saved::has_input(config, call, reader);
  if (fp8) norm.forms = nothing_else_reads ? ops::Forms::fp8 : ops::Forms::both;
  return norm;
}

Tensor Forward::project(Step step, const ops::Operand& input, const ops::Context& context) {
  const auto linear = [&](const ops::Context& into) {
    return fp8 ? fp8->linear(step, input, {}, into) : ops::linear(input.values, weights.linear(step), into);
  };
  if (!adapters.are_on(step)) return linear(context);
  saved.low[step] = adapters.lowered(step, input.values, fresh);
  return adapters.added(step, saved.low[step], linear(fresh), context);
}

ops::Normed Forward::join(Step step, const ops::Operand& input, const Dropout& dropout, const Tensor& residual,
                          const ops::Norm& norm, bool keep_sum) {
  const ops::Linear linear = weights.linear(step);
  // Where the sum is written anyway and nothing comes between, the GEMM adds the residual behind its arithmetic.
  const bool adds = config.pre_layer_norm && (!fp8 || config.fp32_residual);
  if (adds && !dropout.key && !linear.bias.defined() && !adapters.are_on(step)) {
    const Tensor sum =
        fp8 ? fp8->linear(step, input, residual, fresh) : ops::linear_add(input.values, linear.weight, residual, fresh);
    return norm.scale.defined() ? ops::layer_norm(sum, norm, call.type, fresh) : ops::Normed{sum};
  }
  return ops::dropout_add_norm(project(step, input, scratch), residual, norm, dropout, keep_sum, fresh);
}

}  // namespace engine

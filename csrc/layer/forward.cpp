#include "layer/forward.h"

#include "ops/rotary.h"

namespace engine {

ForwardResult Forward::run(bool for_backward) {
  const bool pre = config.pre_layer_norm, keep_sums = for_backward && !config.normalize_invertible;
  {
    const Scope attention_block(lease);
    attend(for_backward);
    saved.attention_norm = join(kAttentionOutput, saved.attended.output, attention_output_dropout, x,
                                weights.norm(kAttentionNorm), pre || keep_sums);
  }
  activate(for_backward);
  const ops::Normed& middle = saved.attention_norm;
  Tensor output;
  if (pre) {
    output = join(kOutput, saved.activated.output, output_dropout, middle.sum, {}, true).sum;
  } else {
    saved.outer_norm =
        join(kOutput, saved.activated.output, output_dropout, middle.output, weights.norm(kOuterNorm), keep_sums);
    output = saved.outer_norm.output;
  }

  (pre ? saved.outer_norm.sum : saved.outer_norm.output).reset();
  if (!keep_sums) saved.outer_norm.output.reset(), saved.attention_norm.sum.reset();
  if (config.recomputes_activation()) saved.activated.output.reset();
  return {output.view(call.x.sizes()), for_backward ? saved : Saved{}};
}

void Forward::attend(bool for_backward) {
  const ops::Context& kept = for_backward ? fresh : scratch;
  if (config.has_input_norm()) saved.outer_norm = ops::layer_norm(x, weights.norm(kOuterNorm), call.type, kept);
  const Tensor input = config.has_input_norm() ? saved.outer_norm.output : rounded_input(scratch);
  if (adapters.are_on(kQkv)) {
    ops::rotate(saved.qkv = project(kQkv, input, kept), attention);
  } else {
    saved.qkv = ops::project_qkv(input, weights.linear(kQkv), attention, kept);
  }
  saved.attended = ops::attention(saved.qkv, attention, kept);
}

void Forward::activate(bool for_backward) {
  const ops::Context& kept = for_backward && !config.recomputes_activation() ? fresh : scratch;
  const ops::Context& for_output = activation_dropout.key ? scratch : kept;
  const Tensor& input = saved.attention_norm.output;
  ops::Activated& activated = saved.activated;
  if (adapters.are_on(kIntermediate)) {
    activated = {for_output.take({input.size(0), config.intermediate_size}, call.type),
                 project(kIntermediate, input, fresh)};
    ops::activate(config.activation, ops::operands_in(activated.kept, config.activation), activated.output);
  } else {
    activated = ops::linear_activation(input, weights.linear(kIntermediate), config.activation,
                                       for_backward ? keep : ops::Keep::nothing, for_output, fresh);
  }
  activated.output = ops::dropped(activated.output, activation_dropout, kept);
}

Tensor Forward::project(Step step, const Tensor& input, const ops::Context& context) {
  if (!adapters.are_on(step)) return ops::linear(input, weights.linear(step), context);
  saved.low[step] = adapters.lowered(step, input, fresh);
  return adapters.added(step, saved.low[step], ops::linear(input, weights.linear(step), fresh), context);
}

ops::Normed Forward::join(Step step, const Tensor& input, const Dropout& dropout, const Tensor& residual,
                          const ops::Norm& norm, bool keep_sum) {
  const ops::Linear linear = weights.linear(step);
  // Where the sum is written anyway and nothing comes between, the GEMM adds the residual behind its arithmetic.
  if (config.pre_layer_norm && !dropout.key && !linear.bias.defined() && !adapters.are_on(step)) {
    const Tensor sum = ops::linear_add(input, linear.weight, residual, fresh);
    return norm.scale.defined() ? ops::layer_norm(sum, norm, call.type, fresh) : ops::Normed{sum};
  }
  return ops::dropout_add_norm(project(step, input, scratch), residual, norm, dropout, keep_sum, fresh);
}

}  // namespace engine

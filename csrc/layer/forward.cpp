//   post-LN:  h = norm(x + drop(attend(x)))        y = norm(h + drop(feed(h)))
//   pre-LN:   h = x + drop(attend(norm(x)))        y = h + drop(feed(norm(h)))
#include "layer/forward.h"

namespace engine {
namespace {

// It ends with the norm between the blocks: the last step of this one under post-LN, the first of the next under
// pre-LN.
ops::Normed attention_block(ForwardOps& op) {
  const auto scratch = op.scratch_scope();
  const ops::Operand input = op.config.has_input_norm() ? op.input_norm() : op.input();
  const Tensor qkv = op.project_qkv(input);
  const ops::Operand attended = op.attend(qkv);
  return op.project_add_norm(kAttentionOutput, attended, op.residual(), kAttentionNorm);
}

Tensor feed_forward_block(ForwardOps& op, const ops::Normed& middle) {
  const ops::Operand activated = op.project_activate(middle.operand());
  if (op.config.pre_layer_norm) return op.project_add(kOutput, activated, middle.sum);
  return op.project_add_norm(kOutput, activated, middle.output, kOuterNorm).output;
}

}  // namespace

ForwardResult run_forward(const Pass::Setting& setting, bool for_backward) {
  ForwardOps op(setting, for_backward);
  return op.finish(feed_forward_block(op, attention_block(op)));
}

}  // namespace engine

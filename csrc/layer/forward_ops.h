// The ops of one forward. Each takes the call's precision and adapters into account, chooses the memory of its result,
// and notes what backward will read.
#pragma once

#include "layer/fp8.h"
#include "layer/pass.h"

namespace engine {

struct ForwardResult {
  Tensor output;
  Saved saved;  // empty unless asked for
};

class ForwardOps : Pass {
 public:
  ForwardOps(const Setting& setting, bool for_backward);

  using Pass::config;

  // Scratch memory that is taken while this lives is given back at its end.
  Scope scratch_scope() { return Scope(lease); }

  // What the QKV projection reads: x, or its norm.
  ops::Operand input();
  ops::Operand input_norm();

  Tensor project_qkv(const ops::Operand& input);

  // These two, and all that follows them, have only the call's `rows` if it has any.
  ops::Operand attend(const Tensor& qkv);
  Tensor residual() const { return picked(x, scratch); }

  ops::Operand project_activate(const ops::Operand& input);

  // The end of a block: the linear op `step`, its dropout, the residual sum and, for the second, the step `norm`.
  Tensor project_add(Step step, const ops::Operand& input, const Tensor& residual);
  ops::Normed project_add_norm(Step step, const ops::Operand& input, const Tensor& residual, Step norm);

  ForwardResult finish(const Tensor& output);

 private:
  // For a result that only backward reads after its block.
  const ops::Context& kept() const { return for_backward ? fresh : scratch; }

  int64_t picked_tokens() const { return (call.rows.defined() ? call.rows : x).size(0); }

  // The norm `step`, with the forms of its output that the next linear op reads.
  ops::Norm norm_of(Step step) const;

  // The linear op `step`, with its adapters.
  Tensor project(Step step, const ops::Operand& input, const ops::Context& context);

  ops::Normed join(Step step, const ops::Operand& input, const Tensor& residual, const ops::Norm& norm);

  const bool for_backward;
  Saved saved;
  std::optional<Fp8Forward> fp8;
};

}  // namespace engine

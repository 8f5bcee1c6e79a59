#pragma once

#include "layer/fp8.h"
#include "layer/pass.h"

namespace engine {

struct ForwardResult {
  Tensor output;
  Saved saved;  // empty unless asked for
};

class Forward : Pass {
 public:
  using Pass::Pass;

  ForwardResult run(bool for_backward);

 private:
  ops::Operand attend(bool for_backward);
  ops::Operand activate(bool for_backward);

  // The norm `step`, for the linear op `reader`.
  ops::Norm norm_before(Step step, Step reader) const;

  // The linear op `step`, with its adapters.
  Tensor project(Step step, const ops::Operand& input, const ops::Context& context);

  // The end of a block: the linear op `step`, dropout, the residual sum and `norm`, if there is one.
  ops::Normed join(Step step, const ops::Operand& input, const Dropout& dropout, const Tensor& residual,
                   const ops::Norm& norm, bool keep_sum);

  Saved saved;
  std::optional<Fp8Forward> fp8;
};

}  // namespace engine

#pragma once

#include "layer/pass.h"
#include "layer/saved.h"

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
  void attend(bool for_backward);
  void activate(bool for_backward);

  // The linear op `step`, with its adapters.
  Tensor project(Step step, const Tensor& input, const ops::Context& context);

  // The end of a block: the linear op `step`, dropout, the residual sum and `norm`, if there is one.
  ops::Normed join(Step step, const Tensor& input, const Dropout& dropout, const Tensor& residual,
                   const ops::Norm& norm, bool keep_sum);

  Saved saved;
};

}  // namespace engine

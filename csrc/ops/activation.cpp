#include "ops/activation.h"

#include <algorithm>

#include "ops/column_sums.h"

namespace engine::ops {

Operands operands_in(const Tensor& pre_activation, Activation activation) {
  if (!is_gated(activation)) return {pre_activation, {}};
  const int64_t half = pre_activation.size(1) / 2;
  return {pre_activation.narrow(1, 0, half), pre_activation.narrow(1, half, half)};
}

void activate(Activation activation, const Operands& operands, const Tensor& output, const Tensor& slope,
              const ActivationExtras& extras) {
  if (output.numel() == 0) return;
  launch(kernels::Activate{activation, type_of(output), output.size(0), output.size(1), matrix(operands.input),
                           matrix(operands.up), matrix(output), matrix(slope), extras.dropout, extras.output},
         output.device());
}

void activate_backward(Activation activation, const Tensor& d_output, const Operands& operands, bool input_is_slope,
                       const ActivationResults& results, const Context& context, const ActivationExtras& extras) {
  const int64_t rows = d_output.size(0), columns = d_output.size(1);
  if (columns == 0) return;
  // Many small parts balance the work best, but each writes a row of partial sums.
  const int64_t parts = std::clamp<int64_t>(rows / 16, 1, results.sums ? 128 : 32768);
  Tensor partials;
  if (results.sums) {
    partials = context.temporary({parts, 1, results.sums.into.numel()},
                                 d_output.scalar_type() == at::kDouble ? at::kDouble : at::kFloat);
  }
  launch(kernels::ActivateBackward{activation, type_of(d_output), rows, columns, input_is_slope, matrix(d_output),
                                   matrix(operands.input), matrix(operands.up), matrix(results.gradients.input),
                                   matrix(results.gradients.up), matrix(results.output), pointer(partials), parts,
                                   extras.dropout, extras.gradients, extras.output},
         context.device);
  if (results.sums) finish_sums(partials, results.sums, context);
}

}  // namespace engine::ops

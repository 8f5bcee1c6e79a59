// An activation and its gradient, as passes of their own. Each matrix is [rows, columns] with contiguous rows, and a
// result may be the very tensor of an operand.
#pragma once

#include "kernels/activation.h"
#include "support/context.h"

namespace engine::ops {

inline kernels::Matrix matrix(const Tensor& tensor) {
  return {pointer(tensor), tensor.defined() ? tensor.stride(0) : 0};
}

// Whether the rows lie apart, each on a multiple of 8 elements from an aligned start.
inline bool has_aligned_rows(const Tensor& matrix) {
  return matrix.stride(0) % 8 == 0 && matrix.stride(0) >= matrix.size(1) && is_aligned(matrix.data_ptr());
}

// What an activation reads, or the gradients of that.
struct Operands {
  Tensor input;  // what goes through the curve: the gate, where there is one
  Tensor up;     // what the gate multiplies; undefined unless the activation is gated
};

// The operands that a linear op's output holds, as views of it.
Operands operands_in(const Tensor& pre_activation, Activation activation);

// What a pass does besides: the dropout after the activation, and the FP8 forms of its results.
struct ActivationExtras {
  Dropout dropout;
  kernels::Fp8Estimate output, gradients;
};

// `slope`, where it is defined, takes the derivative of an activation that is not gated.
void activate(Activation activation, const Operands& operands, const Tensor& output, const Tensor& slope = {},
              const ActivationExtras& extras = {});

// Where `activate_backward` leaves its results. It skips those that are undefined.
struct ActivationResults {
  Operands gradients;
  Tensor output;  // the activation, recomputed
  Gradient sums;  // the column sums of the gradients, side by side
};

// With `input_is_slope`, the input is what `activate` left in `slope`, and the output cannot be recomputed.
void activate_backward(Activation activation, const Tensor& d_output, const Operands& operands, bool input_is_slope,
                       const ActivationResults& results, const Context& context, const ActivationExtras& extras = {});

}  // namespace engine::ops

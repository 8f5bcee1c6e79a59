// norm(dropout(input) + residual) in one pass, and its gradient in another. Matrices are dense, [rows, columns].
#pragma once

#include "kernels/dropout.h"
#include "support/context.h"

namespace engine::ops {

// An undefined scale leaves the norm out.
struct Norm {
  Tensor scale;  // [columns], of the input's type or fp32
  Tensor shift;  // likewise
  double epsilon = 0;
};

struct Normed {
  Tensor sum;         // the norm's input
  Tensor output;      // undefined without a norm
  Tensor statistics;  // [rows, 2], fp32: the mean and the inverse deviation; undefined without a norm
};

// `residual` may be undefined. The sum is written only if `keep_sum`.
Normed dropout_add_norm(const Tensor& input, const Tensor& residual, const Norm& norm, const Dropout& dropout,
                        bool keep_sum, const Context& context);

// The norm alone; the sum is `input` itself.
Normed layer_norm(const Tensor& input, const Norm& norm, const Context& context);

struct NormGradients {
  Gradient scale, shift;
  Gradient bias;  // of the linear op that made the input
};

struct SumGradients {
  Tensor d_residual;
  Tensor d_input;  // d_residual itself without dropout
};

// Where `normed.sum` is undefined, it is recovered from `normed.output`. `d_bypass`, if defined, is the gradient that
// reaches the sum around the norm.
SumGradients dropout_add_norm_gradient(const Tensor& d_output, const Tensor& d_bypass, const Normed& normed,
                                       const Norm& norm, const Dropout& dropout, const NormGradients& gradients,
                                       const Context& context);

}  // namespace engine::ops

// norm(dropout(input) + residual) in one pass, and its gradient in another. Matrices are dense, [rows, columns]. The
// input and the output have the compute type; the residual and the sum have that too, or fp32.
#pragma once

#include "kernels/dropout.h"
#include "ops/fp8.h"

namespace engine::ops {

// An undefined scale leaves the norm out.
struct Norm {
  Tensor scale;  // [columns], of the compute type or fp32
  Tensor shift;  // likewise, or undefined
  double epsilon = 0;
  bool centered = true;         // false for RMSNorm
  Forms forms = Forms::values;  // of the output
};

struct Normed {
  Tensor sum;         // the norm's input
  Tensor output;      // undefined without a norm
  Tensor statistics;  // [rows, 2], fp32: the mean and the inverse deviation; undefined without a norm
  Fp8 fp8;            // the output in e4m3, where that was asked for and the kernel can write it

  Operand operand() const { return {output, fp8}; }
};

// `residual` may be undefined. The sum is written only if `keep_sum`.
Normed dropout_add_norm(const Tensor& input, const Tensor& residual, const Norm& norm, const Dropout& dropout,
                        bool keep_sum, const Context& context);

// The norm alone, with an output of `type`.
Normed layer_norm(const Tensor& sum, const Norm& norm, at::ScalarType type, const Context& context);

// Dropout alone, which is its own gradient. Where it is off, the result is `input` itself.
Tensor dropped(const Tensor& input, const Dropout& dropout, const Context& context);

struct NormGradients {
  Gradient scale, shift;
  Gradient bias;      // of the linear op that made the input
  bool input = true;  // whether d_input is wanted
  Forms forms = Forms::values;
};

struct SumGradients {
  Tensor d_residual;  // of the sum's type
  Tensor d_input;     // d_residual itself where neither dropout nor the type sets them apart
  Fp8 fp8;            // d_input in e5m2, where that was asked for and the kernel can write it

  Operand operand() const { return {d_input, fp8}; }
};

// Where `normed.sum` is undefined, it is recovered from `normed.output`. `d_bypass`, if defined, is the gradient that
// reaches the sum around the norm.
SumGradients dropout_add_norm_gradient(const Tensor& d_output, const Tensor& d_bypass, const Normed& normed,
                                       const Norm& norm, const Dropout& dropout, const NormGradients& gradients,
                                       const Context& context);

// Without a norm: the gradient of the input, in `type`. It makes no pass where there is nothing to do.
Operand dropout_add_gradient(const Tensor& d_sum, at::ScalarType type, const Dropout& dropout, const Gradient& d_bias,
                             Forms forms, const Context& context);

}  // namespace engine::ops

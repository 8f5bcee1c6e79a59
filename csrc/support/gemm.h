// A plain matrix product: torch's or our own on the CPU, and cuBLASLt's on a GPU. Sums are fp32 at least.
#pragma once

#include "support/context.h"

namespace engine::ops {

// output = op(a) op(b) + bias + addend. Every matrix is contiguous.
struct Gemm {
  // The three products of a linear op.
  enum class Form {
    forward,          // a b^T
    input_gradient,   // a b
    weight_gradient,  // a^T b
  };

  Form form;
  const Tensor& a;       // a row for each token
  const Tensor& b;       // of a's type
  const Tensor& output;  // of a's type, or fp32 beside a half type
  Tensor bias;           // a row of the output's type, or undefined
  Tensor addend;         // like the output, or the output itself, or undefined; never together with a bias
  // Makes a weight's gradient one of FP8, on a GPU: `a` is e5m2 and `b` e4m3, both with a column for each token.
  const float* fp8_scale = nullptr;

  void on_cpu() const;
  void on_cuda(const Context& context) const;
};

void multiply(const Gemm& gemm, const Context& context);

}  // namespace engine::ops

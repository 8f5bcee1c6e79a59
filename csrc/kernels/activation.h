// An activation and its gradient, each as one pass over memory. An output may be the very memory of an input.
#pragma once

#include "kernels/activation_table.h"
#include "kernels/dropout.h"
#include "kernels/fp8.h"

namespace engine::kernels {

// [rows, columns] of the kernel's type, with rows `stride` elements apart. `data` is null where there is none.
struct Matrix {
  void* data = nullptr;
  int64_t stride = 0;
};

// output = dropout(curve(input), times `up` for a gated activation). The FP8 forms are written on Hopper, for aligned
// rows of a half type.
struct Activate {
  Activation activation;
  Type type;
  int64_t rows, columns;
  Matrix input, up, output;
  Matrix slope;  // optional: takes the curve's slope
  Dropout dropout;
  Fp8Estimate rounded;  // the output in e4m3

  void on_cpu() const;
  void on_cuda(const Gpu& gpu) const;
};

// The gradients of `input` and `up`. Every result is optional.
struct ActivateBackward {
  Activation activation;
  Type type;
  int64_t rows, columns;
  bool input_is_slope;  // `input` holds what Activate left in `slope`
  Matrix d_output, input, up;
  Matrix d_input, d_up, output;
  void* partials;  // [parts, columns, or 2 columns if gated]: column sums of the gradients, fp64 for fp64, else fp32
  int64_t parts;
  Dropout dropout;
  Fp8Estimate rounded_gradients;  // side by side, in e5m2
  Fp8Estimate rounded_output;

  void on_cpu() const;
  void on_cuda(const Gpu& gpu) const;
};

}  // namespace engine::kernels

// output = norm(dropout(input) + residual), where each of the three steps is optional. Matrices are [rows, columns].
#pragma once

#include "kernels/dropout.h"
#include "kernels/fp8.h"

namespace engine::kernels {

struct alignas(8) RowStatistics {
  float mean, inverse_deviation;
};

struct NormForward {
  Type type;      // of the input and the output
  Type sum_type;  // of the residual and the sum: `type` or fp32
  int64_t rows, columns;
  const void* input;     // may be null
  const void* residual;  // may be null
  Dropout dropout;
  Values scale, shift;  // of `type` or fp32; null where there is none
  float epsilon;
  bool centered;              // false leaves the mean in, as RMSNorm does
  void* sum;                  // the norm's input; may be null
  void* output;               // null for no norm, or where its FP8 form is enough
  RowStatistics* statistics;  // null for no norm
  Fp8Matrix fp8;              // the output in e4m3; only for a half type, on Hopper

  void on_cpu() const;
  void on_cuda(const Gpu& gpu) const;
};

struct NormBackward {
  enum Sum { kScale, kShift, kInput, kSums };  // the column sums: two parameters' gradients, and a bias's

  Type type;      // of d_output and d_input
  Type sum_type;  // of the other matrices: `type` or fp32
  int64_t rows, columns;
  const void* d_output;  // null for no norm
  const void* source;    // the norm's input, or its output if `inverted`; null for no norm
  bool inverted;
  const RowStatistics* statistics;
  Values scale, shift;
  bool centered;
  const void* d_bypass;  // the gradient that reaches the sum around the norm; may be null
  Dropout dropout;
  void* d_sum;      // may be null
  void* d_input;    // may be null
  float* partials;  // [parts, sums, columns]
  int64_t parts;
  int sums;       // how many of them are wanted: none, the scale's, or all
  Fp8Matrix fp8;  // d_input in e5m2; only for a half type, on Hopper

  void on_cpu() const;
  void on_cuda(const Gpu& gpu) const;
};

// On a GPU a warp holds this many columns of a row in registers, and a row has at most one block.
constexpr int kNormWarpColumns = 1024;
constexpr int kNormMostGpuColumns = 32 * kNormWarpColumns;

constexpr bool has_narrow_rows(int64_t columns) { return columns % 8 == 0 && columns <= kNormWarpColumns; }

// Eight warps fill a multiprocessor in backward. With rows of so few bytes, it takes sixteen to keep the bus busy.
constexpr int kNormShortColumns = 512;
constexpr bool has_short_rows(int64_t columns, int sum_bytes) {
  return has_narrow_rows(columns) && columns <= kNormShortColumns && sum_bytes == 2;
}

// The normalised value behind an output. A scale of 0 has lost it, and a tiny one has buried it in rounding, so it is
// held to `bound`, which no normalised value exceeds.
HOST_DEVICE float bounded_inverse(float output, float shift, float inverse_scale, float bound) {
  float value = (output - shift) * inverse_scale;
  return value > bound ? bound : value < -bound ? -bound : value;
}
HOST_DEVICE float inverse_of_scale(float scale) { return scale > 1e-30f || scale < -1e-30f ? 1 / scale : 0; }

}  // namespace engine::kernels

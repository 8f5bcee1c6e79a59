// Matrices in FP8, and the kernels that make them. docs/architecture.md gives the reasons for the formats and scales.
// On a GPU they exist under WITH_SM90 only. Every matrix is contiguous, with a multiple of kFp8Multiple columns.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstring>

#include "kernels/activation_table.h"

namespace engine::kernels {

constexpr int kFp8Multiple = 16;
constexpr int kFp8TokenMultiple = 128;  // a transposed matrix is filled up with zeros, so that its rows start on lines

enum class Fp8Format {
  e4m3,  // activations and weights
  e5m2,  // gradients
};

// The least power of two that brings `bound` into the format, whose largest value is 1.75 times a power of two. It is
// NaN for a bound that is not finite, so that nothing saturates unseen.
HOST_DEVICE float fp8_scale(float bound, Fp8Format format) {
  constexpr int kLeast = 7;  // 2^-120
  if (!(bound <= FLT_MAX)) return NAN;
  int32_t bits;
  memcpy(&bits, &bound, sizeof bits);
  const int exponent = ((bits + 0x1fffff) >> 23) - (format == Fp8Format::e4m3 ? 8 : 15);
  bits = (exponent > kLeast ? exponent : kLeast) << 23;
  memcpy(&bound, &bits, sizeof bits);
  return bound;
}

// From the sum of a row's squares, any of which may have underflowed.
HOST_DEVICE float norm_of(float squares, int64_t columns) { return sqrtf(squares + columns * FLT_MIN); }

// A token's values are its bytes times `scale`.
struct alignas(8) Fp8Row {
  float scale;
  float norm;  // Euclidean; 0 where the scale came from a bound or an estimate
};

// A weight has one scale.
struct alignas(16) Fp8Range {
  float scale;
  float largest, row_norm;  // no value and no row's norm exceeds these
  int32_t stale;            // whether its bytes had yet to be written with this scale
};

struct Fp8Extent {
  float largest = 0, squares = 0;

  HOST_DEVICE void widen(const Fp8Extent& other) {
    largest = fmaxf(largest, other.largest), squares = fmaxf(squares, other.squares);
  }
};

// Where a kernel leaves the FP8 form of a matrix. `bytes` is null where nobody wants it.
struct Fp8Matrix {
  uint8_t* bytes = nullptr;
  Fp8Row* rows = nullptr;
};

// What the parts of a row, which different blocks write, have found of a scale that was estimated. It serves if the
// row's largest value lies in the top 8 binades of e4m3, or the top 16 of e5m2.
struct alignas(2) Fp8Fit {
  bool reached, exceeded;

  // `largest` is that of a part, over the scale. Only ever sets a flag, so that the parts need no order.
  HOST_DEVICE void note(float largest, Fp8Format format) {
    const bool narrow = format == Fp8Format::e4m3;
    if (largest >= (narrow ? 448.f / (1 << 8) : 57344.f / (1 << 16))) reached = true;
    if (largest > (narrow ? 448.f : 57344.f)) exceeded = true;
  }
  HOST_DEVICE bool serves() const { return reached && !exceeded; }
};

// Where a kernel that sees only a part of each row leaves the FP8 form of its result, beside the result itself.
struct Fp8Estimate {
  uint8_t* bytes = nullptr;  // null where nobody wants it
  const Fp8Row* rows = nullptr;
  Fp8Fit* fits = nullptr;
};

// Estimates the scales of a result from the linear op that comes before it, and clears their fits.
struct EstimateScales {
  enum class Of { attended, activated, gated, gradient };  // a squared activation counts as gated

  Of result;
  int64_t rows, depth;
  const Fp8Row* input;  // of the linear op
  const Fp8Range* weight;
  Fp8Row* into;
  Fp8Fit* fits;

  HOST_DEVICE Fp8Format format() const { return result == Of::gradient ? Fp8Format::e5m2 : Fp8Format::e4m3; }
  HOST_DEVICE void estimate(int64_t row) const {
    const float typical = input[row].norm * weight->row_norm / sqrtf(float(depth));  // of that op's output
    const float most = result == Of::attended    ? 8 * typical
                       : result == Of::activated ? 32 * typical
                       : result == Of::gated     ? 16 * typical * typical
                                                 : 1024 * typical;
    into[row] = {fp8_scale(most, format()), 0}, fits[row] = {};
  }

  void on_cpu() const;
  void on_cuda(const Gpu& gpu) const;
};

struct RoundRows {
  Type type;
  Fp8Format format;
  int64_t rows, columns;
  const void* values;
  Fp8Matrix into;
  bool has_scales;  // whether `into.rows` is read rather than written
  // Optional. Without `has_scales`, the rows whose estimate serves are left as they are. With them the fits are noted,
  // on the CPU, where no other kernel does that.
  Fp8Fit* fits;

  void on_cpu() const;
  void on_cuda(const Gpu& gpu) const;
};

// The scales of an activation's output, or of its input's gradient, before any of their values is known. A GEMM sees
// too little of a row to find its largest, but no product exceeds the norms of its factors.
struct BoundRows {
  Activation activation;
  bool gated;
  int64_t rows;
  const Fp8Row* input;  // of the linear op before the activation
  const Fp8Range* before;
  Values bias;  // of that op; may be null
  int64_t bias_size;
  const Fp8Row* d_output;  // of the linear op after it; null in forward
  const Fp8Range* after;
  int64_t outputs;  // of that op
  Fp8Row* into;

  HOST_DEVICE Fp8Row bound(int64_t row, float largest_bias) const {
    constexpr float kSlack = 1.25f;  // covers what rounding adds to two norms, and the overshoot of a curve's slope
    const float reach = kSlack * input[row].norm * before->row_norm + largest_bias;
    float value = 0, slope = 0;
    with_curve<float, Family::all>(activation, [&](auto curve) {
      value = fmaxf(fabsf(curve(reach).value), fabsf(curve(-reach).value));
      slope = fmaxf(curve(reach).slope, kSlack);
    });
    if (!d_output) return {fp8_scale(reach <= FLT_MAX ? value : reach, Fp8Format::e4m3), 0};
    const float d_value = kSlack * d_output[row].norm * sqrtf(float(outputs)) * after->largest;
    return {fp8_scale(d_value * (gated ? fmaxf(slope * reach, value) : slope), Fp8Format::e5m2), 0};
  }

  void on_cpu() const;
  void on_cuda(const Gpu& gpu) const;
};

// A weight's gradient sums over tokens, so their scales cannot be applied afterwards. Each token's two are multiplied,
// the largest product becomes the scale of the whole, and a token's gradient is multiplied by its share of that.
struct ShareScales {
  int64_t rows, padded_rows;
  const Fp8Row *input, *d_output;
  uint16_t* shares;  // [padded_rows] of fp16
  float* scale;

  HOST_DEVICE int exponent(int64_t row) const {
    uint32_t a, b;
    memcpy(&a, &input[row].scale, sizeof a), memcpy(&b, &d_output[row].scale, sizeof b);
    return int(a >> 23 & 255) + int(b >> 23 & 255) - 2 * 127;
  }
  HOST_DEVICE uint16_t share(int64_t row, int largest) const {
    const int below = row < rows ? largest - exponent(row) : 25;
    return below < 15 ? (15 - below) << 10 : below < 25 ? 1 << (24 - below) : 0;
  }

  void on_cpu() const;
  void on_cuda(const Gpu& gpu) const;
};

// The tensor cores take FP8 only with the summed dimension innermost.
struct Transposition {
  const uint8_t* from;     // [rows, columns]
  uint8_t* to;             // [columns, padded_rows]
  const uint16_t* shares;  // null, or what to multiply each row of e5m2 by. What falls below its range is cut off.
  int rows, padded_rows, columns;
};

struct Transpose {
  static constexpr int kMost = 2;

  Transposition jobs[kMost];
  int count = 0;

  void on_cpu() const;
  void on_cuda(const Gpu& gpu) const;
};

}  // namespace engine::kernels

// A weight in e4m3, which has one scale. The optimizer writes it with the scale of the step before, and measures it on
// the way. It is written again only if its scale turns out to have changed, so it depends on nothing but the weight.
#pragma once

#include "kernels/fp8.h"

namespace engine::kernels {

// A weight is measured in parts, and its squares are summed over spans, since the optimizer knows nothing of rows.
constexpr int kFp8Part = 8192, kFp8Span = 128;

struct Fp8Copy {
  const void* values;  // in a half type
  uint8_t* bytes;
  Fp8Range* range;
  Fp8Extent* parts;  // of each, the largest value and the largest sum of a span's squares
  int64_t size;
  int columns;
  int part_count;  // those of all the copies that share the range; 0 in all of them but the first

  // From the most of all its parts. `written` says whether the bytes have the range's scale.
  HOST_DEVICE void settle(Fp8Extent most, bool written) const {
    const int spans_of_row = columns / kFp8Span + (columns % kFp8Span ? 2 : 0);
    const float scale = fp8_scale(most.largest, Fp8Format::e4m3);
    *range = {scale, most.largest, norm_of(most.squares * spans_of_row, columns), !written || scale != range->scale};
  }
};

// Measures whole spans, at most a part of them. It also rounds them, unless `bytes` is null.
Fp8Extent round_part_on_cpu(const Values& values, int64_t begin, int64_t end, uint8_t* bytes, float scale);

struct RoundWeights {
  static constexpr int kMost = 32;

  Type type;
  bool written;  // and measured, by the optimizer
  int count;
  Fp8Copy copies[kMost];

  void on_cpu() const;
  void on_cuda(const Gpu& gpu) const;
};

}  // namespace engine::kernels

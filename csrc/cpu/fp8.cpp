#include "kernels/fp8.h"

#include <c10/util/Float8_e4m3fn.h>
#include <c10/util/Float8_e5m2.h>

#include <vector>

#include "cpu/common.h"
#include "kernels/fp8_weights.h"

namespace engine::kernels {
namespace {

Fp8Extent extent_of(const float* values, int64_t count) {
  Fp8Extent extent;
  for (int64_t i = 0; i < count; ++i) {
    extent.largest = std::max(extent.largest, std::abs(values[i])), extent.squares += values[i] * values[i];
  }
  return extent;
}

template <class Format>
void round_to(const float* values, int64_t count, float scale, uint8_t* bytes) {
  const float most = std::numeric_limits<Format>::max(), inverse = 1 / scale;
  for (int64_t i = 0; i < count; ++i) bytes[i] = Format(std::clamp(values[i] * inverse, -most, most)).x;
}

// Calls `body(row, its values)`.
template <class Body>
void for_each_row(const Values& matrix, int64_t rows, int64_t columns, const Body& body) {
  at::parallel_for(0, rows, cpu::row_grain(columns), [&](int64_t begin, int64_t end) {
    std::vector<float> buffer(columns);
    for (int64_t row = begin; row < end; ++row) body(row, cpu::read(matrix, row * columns, columns, buffer.data()));
  });
}

// e5m2 is the upper byte of fp16.
uint8_t times_share(uint8_t byte, uint16_t share) {
  const auto half = [](uint16_t bits) { return c10::Half(bits, c10::Half::from_bits()); };
  return (half(byte << 8) * half(share)).x >> 8;
}

}  // namespace

void RoundRows::on_cpu() const {
  const auto round = format == Fp8Format::e4m3 ? round_to<c10::Float8_e4m3fn> : round_to<c10::Float8_e5m2>;
  for_each_row({values, type}, rows, columns, [&](int64_t row, const float* own) {
    if (!has_scales && fits && fits[row].serves()) return;
    const Fp8Extent extent = extent_of(own, columns);
    if (!has_scales) into.rows[row] = {fp8_scale(extent.largest, format), norm_of(extent.squares, columns)};
    if (has_scales && fits) fits[row].note(extent.largest / into.rows[row].scale, format);
    round(own, columns, into.rows[row].scale, into.bytes + row * columns);
  });
}

Fp8Extent round_part_on_cpu(const Values& values, int64_t begin, int64_t end, uint8_t* bytes, float scale) {
  Fp8Extent most;
  float buffer[kFp8Span];
  for (end = std::min(end, begin + kFp8Part); begin < end; begin += kFp8Span) {
    const float* span = cpu::read(values, begin, kFp8Span, buffer);
    most.widen(extent_of(span, kFp8Span));
    if (bytes) round_to<c10::Float8_e4m3fn>(span, kFp8Span, scale, bytes + begin);
  }
  return most;
}

void RoundWeights::on_cpu() const {
  for (int i = 0; i < count; ++i) {
    const Fp8Copy& copy = copies[i];
    const auto pass = [&](uint8_t* bytes) {
      at::parallel_for(0, ceil_div(copy.size, kFp8Part), 2, [&](int64_t part, int64_t end) {
        for (; part < end; ++part) {
          const Fp8Extent extent =
              round_part_on_cpu({copy.values, type}, part * kFp8Part, copy.size, bytes, copy.range->scale);
          if (!bytes) copy.parts[part] = extent;
        }
      });
    };
    if (!written) pass(nullptr);
    Fp8Extent most;
    for (int part = 0; part < copy.part_count; ++part) most.widen(copy.parts[part]);
    if (copy.part_count) copy.settle(most, written);
    if (copy.range->stale) pass(copy.bytes);
  }
}

void EstimateScales::on_cpu() const {
  for (int64_t row = 0; row < rows; ++row) estimate(row);
}

void BoundRows::on_cpu() const {
  std::vector<float> buffer(bias_size);
  const float largest_bias = extent_of(cpu::read(bias, 0, bias_size, buffer.data()), bias_size).largest;
  for (int64_t row = 0; row < rows; ++row) into[row] = bound(row, largest_bias);
}

void ShareScales::on_cpu() const {
  int largest = exponent(0);
  for (int64_t row = 1; row < rows; ++row) largest = std::max(largest, exponent(row));
  for (int64_t row = 0; row < padded_rows; ++row) shares[row] = share(row, largest);
  *scale = ldexpf(1, largest);
}

void Transpose::on_cpu() const {
  for (int i = 0; i < count; ++i) {
    const Transposition& job = jobs[i];
    at::parallel_for(0, job.columns / kFp8Multiple, 1, [&](int64_t begin, int64_t end) {
      for (int64_t first = begin * kFp8Multiple; first < end * kFp8Multiple; first += kFp8Multiple) {
        for (int64_t row = 0; row < job.padded_rows; ++row) {
          for (int64_t column = first; column < first + kFp8Multiple; ++column) {
            const uint8_t byte = row < job.rows ? job.from[row * job.columns + column] : 0;
            job.to[column * job.padded_rows + row] = job.shares ? times_share(byte, job.shares[row]) : byte;
          }
        }
      }
    });
  }
}

}  // namespace engine::kernels

#include "kernels/norm.h"

#include <cmath>
#include <vector>

#include "cpu/common.h"

namespace engine::kernels {
namespace {

using Row = std::vector<float>;

// Multiplies a row by its dropout mask and scale.
class RowDropout {
 public:
  RowDropout(const Dropout& dropout, int64_t columns) : dropout_(dropout), words_(ceil_div(columns, 32)) {}

  // `row` has room for whole words.
  void apply(int64_t token, float* row) {
    if (!dropout_.key) return;
    const Dropout dropout = dropout_;
    const uint64_t key = *dropout.key;
    const int count = words_.size();
    uint32_t* words = words_.data();
#pragma omp simd
    for (int w = 0; w < count; ++w) words[w] = hidden_keep_word(dropout, key, token, w);
    for (int w = 0; w < count; ++w, row += 32) {
#pragma omp simd
      for (int i = 0; i < 32; ++i) row[i] *= (words[w] >> i & 1) ? dropout.scale : 0.f;
    }
  }

 private:
  Dropout dropout_;
  std::vector<uint32_t> words_;
};

// Zeros where there are none.
Row as_floats(const Values& values, int64_t columns) {
  Row buffer(columns);
  if (!values.data) return buffer;
  const float* read = cpu::read(values, 0, columns, buffer.data());
  return Row(read, read + columns);
}

// The lanes are spelt out, so that the sum is as accurate with a compiler that does not vectorise it.
template <class Term>
float sum_of(int64_t columns, const Term& term) {
  constexpr int kLanes = 32;
  float lanes[kLanes] = {};
  const int64_t whole = columns - columns % kLanes;
  for (int64_t first = 0; first < whole; first += kLanes) {
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += term(first + lane);
  }
  for (int64_t c = whole; c < columns; ++c) lanes[c - whole] += term(c);
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
  }
  return lanes[0];
}

void read_row(const Values& matrix, int64_t offset, int64_t columns, float* buffer, float* row) {
  matrix.data ? std::copy_n(cpu::read(matrix, offset, columns, buffer), columns, row) : std::fill_n(row, columns, 0.f);
}

void round_to(Type type, int64_t columns, float* row) {
  cpu::dispatch(type, [&](auto tag) {
    for (int64_t c = 0; c < columns; ++c) row[c] = float(typename decltype(tag)::type(row[c]));
  });
}

}  // namespace

void NormForward::on_cpu() const {
  const Row gamma = as_floats(scale, columns), beta = as_floats(shift, columns);
  at::parallel_for(0, rows, cpu::row_grain(columns), [&](int64_t begin, int64_t end) {
    Row values(round_up(columns, 32)), buffer(columns);
    RowDropout mask(dropout, columns);
    float* x = values.data();
    for (int64_t row = begin; row < end; ++row) {
      const int64_t offset = row * columns;
      read_row({input, type}, offset, columns, buffer.data(), x);
      mask.apply(row, x);
      if (residual) {
        const float* r = cpu::read({residual, sum_type}, offset, columns, buffer.data());
        for (int64_t c = 0; c < columns; ++c) x[c] += r[c];
      }
      if (sum) cpu::write({sum, sum_type}, offset, columns, x);
      if (!output) continue;
      round_to(sum_type, columns, x);  // the statistics are those of the sum that backward will read
      const float mean = centered ? sum_of(columns, [=](int64_t c) { return x[c]; }) / columns : 0;
      const float variance = sum_of(columns, [=](int64_t c) { return (x[c] - mean) * (x[c] - mean); }) / columns;
      const float inverse_deviation = 1 / std::sqrt(variance + epsilon);
      for (int64_t c = 0; c < columns; ++c) x[c] = (x[c] - mean) * inverse_deviation * gamma[c] + beta[c];
      cpu::write({output, type}, offset, columns, x);
      statistics[row] = {mean, inverse_deviation};
    }
  });
}

void NormBackward::on_cpu() const {
  const Row gamma = as_floats(scale, columns), beta = as_floats(shift, columns);
  Row inverse_gamma = gamma;
  for (float& value : inverse_gamma) value = inverse_of_scale(value);
  const float bound = std::sqrt(float(columns));

  cpu::for_each_part(rows, parts, [&](int64_t part, int64_t begin, int64_t end) {
    Row gradient(round_up(columns, 32)), normalised(columns), buffer(columns), column_sums(kSums * columns);
    RowDropout mask(dropout, columns);
    float *d = gradient.data(), *n = normalised.data(), *totals = column_sums.data();
    for (int64_t row = begin; row < end; ++row) {
      const int64_t offset = row * columns;
      read_row({d_output, type}, offset, columns, buffer.data(), d);
      if (source) {
        const float* s = cpu::read({source, sum_type}, offset, columns, buffer.data());
        const RowStatistics of_row = statistics[row];
        if (inverted) {
          for (int64_t c = 0; c < columns; ++c) n[c] = bounded_inverse(s[c], beta[c], inverse_gamma[c], bound);
        } else {
          for (int64_t c = 0; c < columns; ++c) n[c] = (s[c] - of_row.mean) * of_row.inverse_deviation;
        }
#pragma omp simd
        for (int64_t c = 0; c < columns; ++c) {
          totals[kScale * columns + c] += d[c] * n[c];
          totals[kShift * columns + c] += d[c];
          d[c] *= gamma[c];
        }
        const float mean = centered ? sum_of(columns, [=](int64_t c) { return d[c]; }) / columns : 0;
        const float slope = sum_of(columns, [=](int64_t c) { return d[c] * n[c]; }) / columns;
        for (int64_t c = 0; c < columns; ++c) d[c] = (d[c] - mean - n[c] * slope) * of_row.inverse_deviation;
      }
      if (d_bypass) {
        const float* b = cpu::read({d_bypass, sum_type}, offset, columns, buffer.data());
        for (int64_t c = 0; c < columns; ++c) d[c] += b[c];
      }
      if (d_sum) cpu::write({d_sum, sum_type}, offset, columns, d);
      mask.apply(row, d);
      if (d_input) cpu::write({d_input, type}, offset, columns, d);
      for (int64_t c = 0; c < columns; ++c) totals[kInput * columns + c] += d[c];
    }
    std::copy_n(totals, sums * columns, partials + part * sums * columns);
  });
}

}  // namespace engine::kernels

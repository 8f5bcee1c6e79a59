// The small fp32 matrices of one head of the CPU's attention.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/addmm_cpu_dispatch.h>
#include <ATen/ops/from_blob.h>

#include <vector>

#include "cpu/common.h"
#include "cpu/product.h"

namespace engine::cpu::attention {

constexpr int kTile = 16;  // the side of a dropout tile

struct Matrix {
  float* data;
  int64_t rows, columns, stride;

  float* operator[](int64_t row) const { return data + row * stride; }
  Matrix slice(int64_t first, int64_t count) const { return {(*this)[first], count, columns, stride}; }
  Matrix at_columns(int64_t first, int64_t count) const { return {data + first, rows, count, stride}; }
  Factor plain() const { return {data, rows, columns, stride, 1}; }
  Factor transposed() const { return plain().transposed(); }
};

// Grows, and is reused from one head to the next.
class Buffer {
 public:
  // Rows have room for whole dropout tiles.
  Matrix shaped(int64_t rows, int64_t columns) {
    const int64_t stride = round_up(columns, kTile);
    if (int64_t(values_.size()) < rows * stride) values_.resize(rows * stride);
    return {values_.data(), rows, columns, stride};
  }
  Matrix zeros(int64_t rows, int64_t columns) {
    const Matrix matrix = shaped(rows, columns);
    std::fill_n(matrix.data, rows * matrix.stride, 0.f);
    return matrix;
  }

 private:
  std::vector<float> values_;
};

// Fills a row with the values from `offset` on.
inline void copy_row(const Values& values, int64_t offset, const Matrix& into, int64_t row) {
  const float* from = read(values, offset, into.columns, into[row]);
  if (from != into[row]) std::copy_n(from, into.columns, into[row]);
}

inline at::Tensor tensor_of(const Factor& factor) {
  return at::from_blob(const_cast<float*>(factor.data), {factor.rows, factor.columns},
                       {factor.row_stride, factor.column_stride}, at::kFloat);
}

inline void multiply(const Factor& a, const Factor& b, const Matrix& into, float scale = 1, bool accumulate = false) {
  if (prefers_own_product()) {
    return own_product({a, b, into.data, into.stride, scale, accumulate ? into.data : nullptr, into.stride});
  }
  at::Tensor result = tensor_of(into.plain());
  at::cpu::addmm_(result, tensor_of(a), tensor_of(b), accumulate ? 1 : 0, scale);
}

}  // namespace engine::cpu::attention

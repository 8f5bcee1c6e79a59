// The fp32 matrix product of the CPU kernels.
#pragma once

#include <cstdint>

namespace engine::cpu {

// Either its rows or its columns are contiguous.
struct Factor {
  const float* data;
  int64_t rows, columns, row_stride, column_stride;

  const float* at(int64_t row, int64_t column) const { return data + row * row_stride + column * column_stride; }
  Factor transposed() const { return {data, columns, rows, column_stride, row_stride}; }
  Factor block(int64_t row, int64_t column, int64_t height, int64_t width) const {
    return {at(row, column), height, width, row_stride, column_stride};
  }
};

// output = scale a b + addend. No size is zero.
struct Product {
  Factor a, b;
  float* output;
  int64_t output_stride;
  float scale = 1;
  const float* addend = nullptr;  // may be the output itself
  int64_t addend_stride = 0;      // 0 adds one row to all
};

// Whether our kernel is the quicker one on this processor, or else torch's. BERT_ENGINE_CPU_GEMM overrides it.
bool prefers_own_product();

// On torch's threads, unless it is called from one. The result does not depend on their number.
void own_product(const Product& product);

}  // namespace engine::cpu

// Describes matrices to Hopper's copy engine (TMA).
#pragma once

#include <cuda.h>

#include "cuda/common.cuh"

namespace engine::cuda::sm90 {

// The width of a box, in 16-bit elements: one row of the 128-byte swizzle.
constexpr int kBoxColumns = 64;
constexpr int kBoxRowBytes = 128;

// A contiguous [rows, columns] of 16-bit elements, copied in swizzled boxes of `box_rows` by kBoxColumns. Outside the
// matrix, loads give zeros and stores are dropped. A null matrix gives a map that must not be used.
inline CUtensorMap matrix_map(const void* data, int64_t rows, int64_t columns, int box_rows) {
  // Looked up at run time, so that the extension links on a machine with no driver.
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
          "cuTensorMapEncodeTiled");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  CUtensorMap map{};
  if (!data) return map;
  const cuuint64_t sizes[] = {cuuint64_t(columns), cuuint64_t(rows)}, strides[] = {cuuint64_t(2 * columns)};
  const cuuint32_t box[] = {kBoxColumns, cuuint32_t(box_rows)}, steps[] = {1, 1};
  const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, const_cast<void*>(data), sizes, strides, box,
                                 steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) throw std::runtime_error("cuTensorMapEncodeTiled gave error " + std::to_string(status));
  return map;
}

}  // namespace engine::cuda::sm90

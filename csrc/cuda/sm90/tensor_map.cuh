// Describes matrices to Hopper's copy engine (TMA).
#pragma once

#include <cuda.h>

#include "cuda/launch.cuh"

namespace engine::sm90 {

// The width of a box, in 16-bit elements: one row of the 128-byte swizzle.
constexpr int kBoxColumns = 64;
constexpr int kBoxRowBytes = 128;

// A tensor of 16-bit or fp32 elements, copied in boxes, which are swizzled if a row has 64 or 128 bytes. Dimensions go
// from the contiguous one outwards, and `strides` are those of the others, in bytes. Outside the tensor, loads give
// zeros and stores are dropped.
template <int rank>
CUtensorMap tensor_map(const void* data, const cuuint64_t (&sizes)[rank], const cuuint64_t (&strides)[rank - 1],
                       const cuuint32_t (&box)[rank], CUtensorMapDataType type = CU_TENSOR_MAP_DATA_TYPE_UINT16) {
  // Looked up at run time, so that the extension links on a machine with no driver.
  static const auto encode = [] {
    void* function = nullptr;
    cuda::check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
                "cuTensorMapEncodeTiled");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  CUtensorMap map;
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  const int row_bytes = box[0] * (type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32 ? 4 : 2);
  const auto swizzle = row_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                       : row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                         : CU_TENSOR_MAP_SWIZZLE_NONE;
  const CUresult status =
      encode(&map, type, rank, const_cast<void*>(data), sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) throw std::runtime_error("cuTensorMapEncodeTiled gave error " + std::to_string(status));
  return map;
}

// [rows, columns] with rows `stride` elements apart. A null matrix gives a map that must not be used.
inline CUtensorMap matrix_map(const void* data, uint64_t rows, uint64_t columns, uint64_t stride, uint32_t box_rows) {
  return data ? tensor_map<2>(data, {columns, rows}, {2 * stride}, {kBoxColumns, box_rows}) : CUtensorMap{};
}

}  // namespace engine::sm90

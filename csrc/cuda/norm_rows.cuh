// How the norm kernels hold a row in registers. A warp has 1024 columns of it, as four packs a lane. Up to that width,
// and aligned, rows are "narrow", and each warp of a block has its own. Otherwise a whole block shares one.
#pragma once

#include "cuda/common.cuh"
#include "cuda/unrolled.cuh"
#include "kernels/norm.h"

namespace engine::kernels::norm {

using namespace cuda;

constexpr int kPacks = kNormWarpColumns / (32 * kPack);
constexpr int kWarps = 8;

using Floats = float[kPack];
// A float for each column of a narrow row, by half of a pack, so that a warp's accesses are contiguous.
template <bool narrow_rows>
using Table = float4[2][narrow_rows ? kPacks * 32 : 1];

// A thread's part of a row as it lies in memory. Kept as words, since nvcc repacks an array of halves at every branch.
template <class T>
struct Stored {
  struct alignas(16) Words {
    uint32_t at[sizeof(Pack<T>) / 4];
  } packs[kPacks];

  __device__ float operator()(int pack, int i) const {
    if constexpr (std::is_same_v<T, float>) return __uint_as_float(packs[pack].at[i]);
    const uint32_t word = packs[pack].at[i / 2];
    if constexpr (std::is_same_v<T, bf16>) return __uint_as_float(i % 2 ? word & 0xffff0000 : word << 16);
    return __half2float(__ushort_as_half(i % 2 ? word >> 16 : word));
  }
  __device__ void set(int pack, const Pack<T>& values) { packs[pack] = reinterpret_cast<const Words&>(values); }
};

template <class T, bool narrow_rows>
struct Place {
  int rows, columns;
  int warp_index = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);  // tells the compiler that the whole warp agrees

  __device__ int lane() const { return threadIdx.x % 32; }
  __device__ int warp() const { return warp_index; }
  __device__ bool aligned() const { return narrow_rows || columns % kPack == 0; }
  __device__ int column(int pack) const {
    return (narrow_rows ? 0 : warp() * kNormWarpColumns) + (pack * 32 + lane()) * kPack;
  }
  __device__ bool holds(int pack, int i) const { return column(pack) + (narrow_rows ? 0 : i) < columns; }

  // From the last row to the first: L2 still has the end of what the kernel before wrote, and the kernel after begins
  // with what this one wrote last.
  __device__ int first_row() const { return rows - 1 - (narrow_rows ? blockIdx.x * kWarps + warp() : blockIdx.x); }
  __device__ int next_row(int row) const { return row - (narrow_rows ? gridDim.x * kWarps : gridDim.x); }

  // Leaves `into` as it is where there is no such matrix, row or column, so it must start as zeros.
  __device__ void load(const void* matrix, int row, Stored<T>& into) const {
    if (!matrix || row < 0) return;
    const T* from = static_cast<const T*>(matrix) + int64_t(row) * columns;
    UNROLLED(p, kPacks) {
      if (!aligned()) {
        into.set(p, load_pack(from, column(p), columns, false));
      } else if (holds(p, 0)) {
        into.packs[p] = *reinterpret_cast<const typename Stored<T>::Words*>(from + column(p));
      }
    }
  }
  __device__ void store(void* matrix, int row, int pack, const Pack<T>& values) const {
    if (matrix) store_pack(static_cast<T*>(matrix) + int64_t(row) * columns, column(pack), columns, aligned(), values);
  }

  // Each lane draws one of the warp's 32 words, and fetches a pack's eight bits from the lane that drew them.
  __device__ uint32_t draw(const Dropout& dropout, uint64_t key, int row) const {
    return dropout.key ? hidden_keep_word(dropout, key, row, narrow_rows ? lane() : threadIdx.x) : ~0u;
  }
  __device__ uint32_t keep_bits(uint32_t drawn, int pack) const {
    return __shfl_sync(kWholeWarp, drawn, pack * 8 + lane() / 4) >> lane() % 4 * 8;
  }

  __device__ float row_mean(float value) const {
    value = warp_sum(value);
    if constexpr (!narrow_rows) {
      __shared__ float of_warp[32];
      __syncthreads();
      if (lane() == 0) of_warp[warp()] = value;
      __syncthreads();
      value = warp_sum(lane() < blockDim.x / 32 ? of_warp[lane()] : 0.f);
    }
    return value / columns;
  }
};

// One of a norm's parameters, which is of type T or fp32; 0 past the last column, and where there is no norm. For
// narrow rows a block widens it once, into `table`, and must synchronise before the first `get`.
template <class T, bool narrow_rows, bool inverted = false>
class Parameter {
 public:
  __device__ Parameter(const Place<T, narrow_rows>& place, const Values& vector, Table<narrow_rows>& table)
      : place_(place), vector_(vector), table_(table) {
    static_assert(4 * 32 * kWarps == kNormWarpColumns);
    if constexpr (narrow_rows) table[threadIdx.x % 2][threadIdx.x / 2] = four_from(4 * threadIdx.x);
  }

  __device__ void get(int pack, Floats& into) const {
    UNROLLED(half, 2) {
      const float4 four =
          narrow_rows ? table_[half][pack * 32 + place_.lane()] : four_from(place_.column(pack) + 4 * half);
      into[4 * half] = four.x, into[4 * half + 1] = four.y, into[4 * half + 2] = four.z, into[4 * half + 3] = four.w;
    }
  }

 private:
  __device__ float at(int column) const {
    if (!vector_.data || column >= place_.columns) return 0;
    const float value = vector_.type == Type::fp32 ? static_cast<const float*>(vector_.data)[column]
                                                   : float(static_cast<const T*>(vector_.data)[column]);
    return inverted ? inverse_of_scale(value) : value;
  }
  __device__ float4 four_from(int first) const { return {at(first), at(first + 1), at(first + 2), at(first + 3)}; }

  const Place<T, narrow_rows>& place_;
  const Values vector_;
  Table<narrow_rows>& table_;
};

// Calls `launch(type, narrow_rows, most_threads, threads)`. The op has aligned the start of each tensor.
template <class Launch>
void dispatch_width(Type type, int64_t columns, Launch&& launch) {
  const int threads = 32 * ceil_div(columns, kNormWarpColumns);
  using Few = std::integral_constant<int, kWarps * 32>;
  dispatch_up_to_fp32(type, [&](auto tag) {
    if (has_narrow_rows(columns)) return launch(tag, std::true_type{}, Few{}, Few::value);
    if (threads <= Few::value) return launch(tag, std::false_type{}, Few{}, threads);
    launch(tag, std::false_type{}, std::integral_constant<int, 1024>{}, threads);
  });
}

}  // namespace engine::kernels::norm

// How the norm kernels hold a row in registers. A warp has up to 1024 columns of it, in pieces of one access a lane. Up
// to that width, and aligned, rows are "narrow", and each warp of a block has its own. Otherwise a block shares one.
//
// Each matrix crosses the memory bus once. The kernels stay resident, and ask for their next row as soon as they have
// widened this one, so that loads are in flight throughout.
#pragma once

#include "cuda/fp8.cuh"
#include "cuda/launch.cuh"
#include "kernels/norm.h"

namespace engine::kernels::norm {

using namespace cuda;

constexpr int kWarps = 8;

// `width` neighbouring elements as they lie in memory. Kept as words, since nvcc repacks an array of halves at every
// branch.
template <class T, int width>
struct alignas(width * sizeof(T)) Piece {
  static constexpr int kWords = width * sizeof(T) / 4;
  uint32_t words[kWords];

  __device__ static Piece rounded(const float (&values)[width]) {
    Piece piece;
    UNROLLED(w, kWords) {
      if constexpr (std::is_same_v<T, bf16>) {
        const __nv_bfloat162 two = __floats2bfloat162_rn(values[2 * w], values[2 * w + 1]);
        piece.words[w] = reinterpret_cast<const uint32_t&>(two);
      } else if constexpr (std::is_same_v<T, fp16>) {
        const __half2 two = __floats2half2_rn(values[2 * w], values[2 * w + 1]);
        piece.words[w] = reinterpret_cast<const uint32_t&>(two);
      } else {
        piece.words[w] = __float_as_uint(values[w]);
      }
    }
    return piece;
  }

  __device__ float operator[](int i) const {
    if constexpr (std::is_same_v<T, float>) return __uint_as_float(words[i]);
    const uint32_t word = words[i / 2];
    if constexpr (std::is_same_v<T, bf16>) return __uint_as_float(i % 2 ? word & 0xffff0000 : word << 16);
    return __half2float(__ushort_as_half(i % 2 ? word >> 16 : word));
  }
};

// A thread's place. `span` is the columns that a warp has room for, and `most_threads` is 0 for narrow rows.
template <class Compute, class Residual, int span, int most_threads>
struct Place {
  using T = Compute;
  using Sum = Residual;
  static constexpr bool kNarrow = most_threads == 0, kWritesFp8 = sizeof(T) == 2;
  static constexpr int kSpan = span, kThreads = kNarrow ? kWarps * 32 : most_threads;
  // 16 bytes of the wider type, so that each access of a warp is to whole, neighbouring sectors.
  static constexpr int kWidth = 16 / sizeof(Sum), kPieces = span / (32 * kWidth), kQuads = kWidth / 4;

  using Floats = float[kWidth];
  template <class U>
  using Stored = Piece<U, kWidth>[kPieces];
  // A float for each column of a narrow row, by quad of a piece, so that a warp's accesses are contiguous.
  using Table = float4[kQuads][kNarrow ? kPieces * 32 : 1];

  int rows, columns;
  int warp_index = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);  // tells the compiler that the whole warp agrees

  __device__ int lane() const { return threadIdx.x % 32; }
  __device__ int warp() const { return warp_index; }
  __device__ bool aligned() const { return kNarrow || columns % kWidth == 0; }
  __device__ int column(int piece) const { return (kNarrow ? 0 : warp() * span) + (piece * 32 + lane()) * kWidth; }
  __device__ bool holds(int piece, int i) const { return column(piece) + (kNarrow ? 0 : i) < columns; }

  // From the last row to the first: L2 still has the end of what the kernel before wrote, and the kernel after begins
  // with what this one wrote last.
  __device__ int first_row() const { return rows - 1 - (kNarrow ? blockIdx.x * kWarps + warp() : blockIdx.x); }
  __device__ int next_row(int row) const { return row - (kNarrow ? gridDim.x * kWarps : gridDim.x); }

  // Leaves `into` as it is where there is no such matrix, row or column, so it must start as zeros.
  template <class U>
  __device__ void load(const void* matrix, int row, Piece<U, kWidth> (&into)[kPieces]) const {
    if (!matrix || row < 0) return;
    const U* from = static_cast<const U*>(matrix) + int64_t(row) * columns;
    UNROLLED(p, kPieces) {
      if (!aligned()) {
        Floats values;
        UNROLLED(i, kWidth) values[i] = holds(p, i) ? float(from[column(p) + i]) : 0.f;
        into[p] = Piece<U, kWidth>::rounded(values);
      } else if (holds(p, 0)) {
        into[p] = *reinterpret_cast<const Piece<U, kWidth>*>(from + column(p));
      }
    }
  }

  // Returns the values as they were rounded.
  template <class U>
  __device__ Piece<U, kWidth> store(void* matrix, int row, int p, const Floats& values) const {
    const auto piece = Piece<U, kWidth>::rounded(values);
    if (!matrix) return piece;
    U* to = static_cast<U*>(matrix) + int64_t(row) * columns + column(p);
    if (!aligned()) {
      UNROLLED(i, kWidth)
        if (holds(p, i)) to[i] = U(values[i]);
    } else if (holds(p, 0)) {
      *reinterpret_cast<Piece<U, kWidth>*>(to) = piece;
    }
    return piece;
  }

  template <Fp8Format format>
  __device__ void store(const Fp8Matrix& matrix, int row, const Floats (&values)[kPieces]) const {
    if constexpr (kWritesFp8) {
      if (!matrix.bytes) return;
      Extent extent;
      UNROLLED(p, kPieces)
        if (holds(p, 0)) extent.add(values[p]);
      if constexpr (!kNarrow) extent = {of_each_warp<Fp8Extent>(extent.of_warp())};
      const Fp8Row own = extent.of_warp().row(format, columns);
      if (column(0) == 0) matrix.rows[row] = own;
      const float inverse_scale = __fdividef(1, own.scale);
      UNROLLED(p, kPieces)
        if (holds(p, 0))
          to_fp8<format>(values[p], inverse_scale).store(matrix.bytes + int64_t(row) * columns + column(p));
    }
  }

  // Each lane draws one of the warp's 32 words, and fetches a piece's bits from the lane that drew them.
  __device__ uint32_t draw(const Dropout& dropout, uint64_t key, int row) const {
    return dropout.key ? hidden_keep_word(dropout, key, row, kNarrow ? lane() : threadIdx.x) : ~0u;
  }
  __device__ uint32_t keep_bits(uint32_t drawn, int piece) const {
    return __shfl_sync(kWholeWarp, drawn, piece * kWidth + lane() * kWidth / 32) >> lane() * kWidth % 32;
  }

  // Of the sums of each piece.
  __device__ float row_mean(const float (&sums)[kPieces]) const {
    float value = 0;
    UNROLLED(p, kPieces) value += sums[p];
    value = warp_sum(value);
    if constexpr (!kNarrow) value = warp_sum(of_each_warp(value));
    return value / columns;
  }

  // Lane i gets the value of warp i, or zero.
  template <class Value>
  __device__ Value of_each_warp(Value own) const {
    __shared__ Value of_warp[32];
    __syncthreads();
    if (lane() == 0) of_warp[warp()] = own;
    __syncthreads();
    return lane() < blockDim.x / 32 ? of_warp[lane()] : Value{};
  }
};

// One of a norm's parameters, which is of the compute type or fp32; 0 past the last column, and where there is none.
// For narrow rows a block widens it once, into `table`, and must synchronise before the first `get`.
template <class P, bool inverted = false>
class Parameter {
 public:
  __device__ Parameter(const P& place, const Values& vector, typename P::Table& table)
      : place_(place), vector_(vector), table_(table) {
    static_assert(4 * P::kThreads >= P::kSpan);
    if constexpr (P::kNarrow) {
      if (4 * threadIdx.x < P::kSpan)
        table[threadIdx.x % P::kQuads][threadIdx.x / P::kQuads] = four_from(4 * threadIdx.x);
    }
  }

  __device__ void get(int piece, typename P::Floats& into) const {
    UNROLLED(q, P::kQuads) {
      const float4 four = P::kNarrow ? table_[q][piece * 32 + place_.lane()] : four_from(place_.column(piece) + 4 * q);
      into[4 * q] = four.x, into[4 * q + 1] = four.y, into[4 * q + 2] = four.z, into[4 * q + 3] = four.w;
    }
  }

 private:
  __device__ float at(int column) const {
    if (!vector_.data || column >= place_.columns) return 0;
    const float value = vector_.type == Type::fp32 ? static_cast<const float*>(vector_.data)[column]
                                                   : float(static_cast<const typename P::T*>(vector_.data)[column]);
    return inverted ? inverse_of_scale(value) : value;
  }
  __device__ float4 four_from(int first) const { return {at(first), at(first + 1), at(first + 2), at(first + 3)}; }

  const P& place_;
  const Values vector_;
  typename P::Table& table_;
};

template <class T, class Sum, class Launch>
void dispatch_width(int64_t columns, Launch&& launch) {
  constexpr int kFew = kWarps * 32;
  if (!has_narrow_rows(columns)) {
    const int threads = 32 * ceil_div(columns, kNormWarpColumns);
    if (threads <= kFew) return launch(Tag<Place<T, Sum, kNormWarpColumns, kFew>>{}, threads);
    return launch(Tag<Place<T, Sum, kNormWarpColumns, 1024>>{}, threads);
  }
  if constexpr (sizeof(T) == 2) {  // a row of fp32 keeps enough bytes in flight at any of these widths
    if (columns <= kNormShortColumns) return launch(Tag<Place<T, Sum, kNormShortColumns, 0>>{}, kFew);
    if (columns <= 768) return launch(Tag<Place<T, Sum, 768, 0>>{}, kFew);
  }
  launch(Tag<Place<T, Sum, kNormWarpColumns, 0>>{}, kFew);
}

// Calls `launch(Tag<Place>, threads)`. The op has aligned the start of each tensor.
template <class Kernel, class Launch>
void dispatch_place(const Kernel& kernel, Launch&& launch) {
  dispatch_up_to_fp32(kernel.type, [&](auto tag) {
    using T = typename decltype(tag)::type;
    if (kernel.sum_type == Type::fp32) return dispatch_width<T, float>(kernel.columns, launch);
    dispatch_width<T, T>(kernel.columns, launch);
  });
}

}  // namespace engine::kernels::norm

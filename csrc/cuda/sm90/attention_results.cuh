// How the attention kernels write their results: in a half type and, where that is asked for, in FP8 too.
#pragma once

#include "cuda/fp8.cuh"
#include "cuda/sm90/attention_work.cuh"
#include "cuda/sm90/fragments.cuh"

namespace engine::sm90 {

using kernels::Fp8Format;

// A warp writes 16 rows at a time, as whole lines: a lane has one chunk of rows lane / 8 + 4 i.
using RowChunks = uint4[4];

// A lane's share of the rows from `row` of a sequence on. It is made well ahead, since the scales take long to come.
struct OwnRows {
  kernels::Fp8Estimate rounded;
  int lane = lane_anew();
  uint32_t scales[4] = {};  // the estimated ones

  __device__ __forceinline__ OwnRows(const kernels::Fp8Estimate& rounded, const Run& run, int row) : rounded(rounded) {
    if (!rounded.bytes) return;
    UNROLLED(i, 4) {
      const int token = run.first_token + min(row + lane / 8 + 4 * i, run.length - 1);
      asm volatile("ld.global.nc.b32 %0, [%1];" : "=r"(scales[i]) : "l"(rounded.rows + token));
    }
  }
  // Of a power of two. That of a NaN is negative, so its row is never found to fit.
  __device__ float inverse(int i) const { return __uint_as_float(0x7f000000 - scales[i]); }
};

template <class T>
__device__ __forceinline__ float largest_of(const uint4& chunk) {
  using Two = std::conditional_t<std::is_same_v<T, cuda::bf16>, __nv_bfloat162, __half2>;
  const auto two = [](const uint32_t& word) { return __habs2(reinterpret_cast<const Two&>(word)); };
  const Two most = __hmax2(__hmax2(two(chunk.x), two(chunk.y)), __hmax2(two(chunk.z), two(chunk.w)));
  return __hmax(most.x, most.y);
}

// Where a warp's rows of one head go, and how much of them exists there.
template <class T, Fp8Format format>
struct Window {
  void* matrix;
  const OwnRows& own;
  int64_t stride;
  int token, column;  // the first of each
  int rows, columns;

  __device__ __forceinline__ void put(int chunk, const RowChunks& values) const {
    const int own_token = token + own.lane / 8, left = 8 * chunk < columns ? rows - own.lane / 8 : 0;
    const int64_t first = own_token * stride + column + 8 * chunk;
    uint4* into = reinterpret_cast<uint4*>(static_cast<T*>(matrix) + first);
    UNROLLED(i, 4) {
      if (4 * i < left) *into = values[i];
      into += stride / 2;
    }
    if (!own.rounded.bytes) return;
    uint8_t* bytes = own.rounded.bytes + first;
    kernels::Fp8Fit* fits = own.rounded.fits + own_token;
    UNROLLED(i, 4) {
      float wide[cuda::kPack];
      cuda::widen<T>(values[i], wide);
      const auto result = cuda::to_fp8<format>(wide, own.inverse(i));
      if (4 * i < left) result.store(bytes);
      fits[4 * i].note(largest_of<T>(values[i]) * (4 * i < left ? own.inverse(i) : 0), format);
      bytes += 4 * stride;
    }
  }
};

// The warp's rows of strip `s`, by way of its part of `staging`.
template <class Window>
__device__ __forceinline__ void write_rows(const Operand& values, Tile& staging, int warp, int s, const Window& into) {
  const int lane = into.own.lane;
  store_operand(values, staging, warp, lane);
  __syncwarp();
  RowChunks chunks;
  UNROLLED(i, 4) chunks[i] = staging.at(16 * warp + 4 * i + lane / 8, lane % 8);
  __syncwarp();
  into.put(8 * s + lane % 8, chunks);
}

}  // namespace engine::sm90

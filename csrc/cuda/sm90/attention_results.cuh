// How the attention kernels write their results: in a half type and, where that is asked for, in FP8 too.
#pragma once

#include "cuda/fp8.cuh"
#include "cuda/sm90/fragments.cuh"

namespace engine::sm90 {

using kernels::Fp8Format;

// Brings the scale of a token's row close, well before it is needed.
__device__ __forceinline__ void prefetch_scale(const kernels::Fp8Guess& rounded, int token) {
  if (rounded.bytes) asm volatile("prefetch.global.L1 [%0];" ::"l"(rounded.rows + token));
}

// Where a result goes, and how much of it exists there.
template <class T, Fp8Format format>
struct Window {
  void* matrix;
  const kernels::Fp8Guess& rounded;
  int64_t stride;
  int token, column;  // the first of each
  int rows, columns;

  __device__ Window strip(int s) const {
    return {matrix, rounded, stride, token, column + s * kSide, rows, columns - s * kSide};
  }

  // One chunk of four rows that lie `apart`.
  __device__ __forceinline__ void put(int row, int apart, int chunk, const uint4 (&values)[4]) const {
    const int64_t first = (token + row) * stride + column + 8 * chunk;
    const int left = 8 * chunk < columns ? rows - row : 0;
    uint4* into = reinterpret_cast<uint4*>(static_cast<T*>(matrix) + first);
    UNROLLED(i, 4) {
      if (i * apart < left) *into = values[i];
      into += apart * stride / 8;
    }
    if (!rounded.bytes) return;
    float scales[4];
    UNROLLED(i, 4) scales[i] = i * apart < left ? __ldg(&rounded.rows[token + row + i * apart].scale) : 1;
    UNROLLED(i, 4) {
      float own[cuda::kPack];
      cuda::widen<T>(values[i], own);
      cuda::Extent extent;
      extent.add(own);
      const float inverse = __fdividef(1, scales[i]);
      if (i * apart >= left) continue;
      cuda::store_fp8<format>(rounded.bytes + first + i * apart * stride, own, inverse);
      rounded.fits[token + row + i * apart].note(extent.largest * inverse, format);
    }
  }
};

// Writes the warp's 16 rows. `staging` turns them into whole 128-byte lines; TMA
// cannot do it, since it would write past the end of a sequence.
template <class Window>
__device__ __forceinline__ void write_rows(const Operand& values, Tile& staging, int warp, const Window& into) {
  store_operand(values, staging, warp);
  __syncwarp();
  uint4 chunks[4];
  UNROLLED(i, 4) chunks[i] = staging.at(16 * warp + 4 * i + lane() / 8, lane() % 8);
  __syncwarp();
  into.put(lane() / 8, 4, lane() % 8, chunks);
}

// Writes the warp's rows as the columns of its two chunks. `staging` holds 128 chunks.
template <class Window>
__device__ __forceinline__ void write_columns(const Operand& values, uint4* staging, ChunkPair chunks,
                                              const Window& into) {
  UNROLLED(k, 4) {
    const uint32_t* a = values.at + 4 * k;
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     shared_address(staging + 32 * k + lane())),
                 "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])
                 : "memory");
  }
  __syncwarp();
  uint4 turned[4];
  UNROLLED(k, 4) turned[k] = staging[32 * k + (lane() & 16) + lane() % 2 * 8 + lane() / 2 % 8];
  __syncwarp();
  into.put(lane() / 2, 16, chunks[lane() % 2], turned);
}

}  // namespace engine::sm90

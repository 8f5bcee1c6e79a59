// Between a tile's columns and its offsets. Row i and column j are j - i apart, so each row is shifted by its own
// amount, which no instruction on fragments can do. Values therefore go through shared memory: as whole fragments on
// one side, and one by one on the other. The layouts are chosen so that neither side has a bank conflict.
#pragma once

#include "cuda/disentangled/tiles.cuh"

namespace engine::disentangled {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// `row_stride` and `half_stride` are the bytes to the next row, and to a row's second eight columns.
template <int row_stride, int half_stride>
__device__ __forceinline__ void write_fragment(const Operand& values, char* first, bool wanted) {
#if __CUDA_ARCH__ >= 900
  const uint32_t* a = values.at;
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4}; }" ::
          "r"(shared_address(first) + lane() % 16 * row_stride + lane() / 16 * half_stride),
      "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(int(wanted))
      : "memory");
#else
  if (!wanted) return;
  char* own = first + lane() / 4 * row_stride + lane() % 4 * 4;
  UNROLLED(i, 4) *reinterpret_cast<uint32_t*>(own + i % 2 * 8 * row_stride + i / 2 * half_stride) = values.at[i];
#endif
}

// The products of 64 tokens with the positions that they meet in a tile. Of the 128 offsets of the earlier and the
// later block, a warp's 16 tokens meet 80: five fragments, from number `first_fragment` on.
template <class T>
class alignas(128) Window {
 public:
  static __device__ int first_fragment(bool of_rows, int warp) { return of_rows ? 3 - warp : warp; }

  // `of_rows` says whether the tokens are the tile's rows, which the warp reads back itself, or its columns.
  template <bool of_rows, bool later>
  __device__ __forceinline__ void write(const Strip& products, int warp) {
    const int first = first_fragment(of_rows, warp);
    constexpr int kRowStride = of_rows ? 16 : kPitch, kHalfStride = of_rows ? 256 : 16;
    char* into = bytes_[kSide * warp] + (4 * later - first) * 2 * kHalfStride;
    UNROLLED(c, 4) {
      write_fragment<kRowStride, kHalfStride>(Operand::rounded<T>(products.fragments[0][c]), into + c * 2 * kHalfStride,
                                              later ? c == 0 || c <= first : c == 3 || c >= first);
    }
  }

  __device__ __forceinline__ void read_rows(Strip& scores, int warp) const {
    UNROLLED(odd, 2) {
      const int place = lane() % 4 * 2 + odd - lane() / 4 + 8;
      const char* own = bytes_[kSide * warp] + place / 8 * 256 + place % 8 * 2 + lane() / 4 * 16;
      UNROLLED(pair, 16) scores[2 * pair + odd] = at(own + (pair / 2 + 1) * 256 - pair % 2 * 128);
    }
  }

  __device__ __forceinline__ void add_columns(Strip& scores, int warp) const {
    const int column = lane() % 4 * 2;
    const char* own = bytes_[column] + 2 * (column - lane() / 4 - kSide * warp + kRows);
    UNROLLED(i, 32)
      scores[i] += at(own + Strip::column(i) * kPitch + 2 * (Strip::column(i) % kSide - 8 * Strip::half(i)));
  }

  // The warp's part, for another use.
  __device__ SharedRows<T, kRows> staging(int warp) { return {reinterpret_cast<uint4*>(bytes_[kSide * warp])}; }

 private:
  static constexpr int kPitch = 176;

  static __device__ float at(const char* place) { return float(*reinterpret_cast<const T*>(place)); }

  char bytes_[kRows][kPitch];
};

// dS by row and offset. The tile of step n completes block n of the offsets and begins block n + 1, so two blocks take
// turns. Eight offsets of a row are a chunk, and the 64 rows' chunks lie together.
class alignas(1024) ByOffset {
 public:
  __device__ __forceinline__ void write(Left d_scores, int step, int warp) {
    UNROLLED(odd, 2) {
      const int place = lane() % 4 * 2 + odd - lane() / 4 + 8;
      const int own =
          (place / 8 + 7 - 2 * warp + 8 * step) * kChunkBytes + (kSide * warp + lane() / 4) * 16 + place % 8 * 2;
      UNROLLED(pair, 16) {
        const int first = (own + (pair / 2 - pair % 2) * kChunkBytes) & (sizeof blocks_ - 1);
        *reinterpret_cast<uint16_t*>(reinterpret_cast<char*>(blocks_) + first + pair % 2 * 128) =
            d_scores.pair(pair) >> 16 * odd;
      }
    }
  }

  // The warp's rows of the block that `step` completed, or else the warp's offsets of its transpose.
  template <bool transposed>
  __device__ __forceinline__ Left read(int step, int warp) const {
    const int chunk = transposed ? 2 * warp + lane() / 8 % 2 : lane() / 16;
    const int row = transposed ? lane() / 16 * 8 + lane() % 8 : kSide * warp + lane() % 16;
    const uint32_t own = shared_address(&blocks_[step % 2]) + chunk * kChunkBytes + row * 16;
    Left left;
    UNROLLED(k, 4)
      left.fragments[0][k] = Operand::read<transposed>(own + k * (transposed ? kSide * 16 : 2 * kChunkBytes));
    return left;
  }

  // Before an item's first step, for another use.
  __device__ Tile& spare(int number) { return blocks_[number]; }

 private:
  static constexpr int kChunkBytes = kRows * 16;

  Tile blocks_[2];
};

}  // namespace engine::disentangled

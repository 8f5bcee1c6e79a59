// Rows of one head in shared memory: how they get there, how a warp multiplies with them, and how results leave.
#pragma once

#include "cuda/mma/fragments.cuh"

namespace engine::mma {

constexpr int kWarps = 4, kThreads = 32 * kWarps;

// Copies `bytes`, or zeros unless `there`. From sm_80 on it runs in the background, until `await_copies`.
template <int bytes>
__device__ __forceinline__ void copy_in(void* into, const void* from, bool there) {
#if __CUDA_ARCH__ >= 800
  const uint32_t address = __cvta_generic_to_shared(into);
  if constexpr (bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(there ? 16 : 0)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(address), "l"(from), "r"(there ? 4 : 0)
                 : "memory");
  }
#else
  using Word = std::conditional_t<bytes == 16, uint4, uint32_t>;
  *static_cast<Word*>(into) = there ? __ldg(static_cast<const Word*>(from)) : Word{};
#endif
}

// By the whole block, which then sees what any of its threads copied.
__device__ __forceinline__ void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  __syncthreads();
}

// One head of one sequence in global memory.
struct HeadRows {
  uint16_t* first;
  int stride, length, head_size;

  // `head` counts among the `heads` of a token.
  __device__ HeadRows(const void* tensor, int heads, int head_size, int head, int first_token, int length)
      : first(static_cast<uint16_t*>(const_cast<void*>(tensor)) + (int64_t(first_token) * heads + head) * head_size),
        stride(heads * head_size),
        length(length),
        head_size(head_size) {}

  __device__ bool holds(int row, int chunk) const { return row < length && chunk * kPack < head_size; }
  __device__ uint4* at(int row, int chunk) const {
    return reinterpret_cast<uint4*>(first + int64_t(row) * stride) + chunk;
  }
};

// A view of rows of `width` half values, whose chunks of 16 bytes are swizzled so that no access has a bank conflict.
// It starts on a multiple of 8 rows, and of 256 bytes.
template <class T, int width>
struct SharedRows {
  static constexpr int kChunks = width / kPack, kFragments = width / kSide;

  uint4* chunks;

  __device__ SharedRows from(int row) const { return {chunks + row * kChunks}; }
  __device__ uint4& at(int row, int chunk) const {
    return chunks[row * kChunks + (chunk ^ (kChunks < 8 ? row / 2 % 4 : row % 8))];
  }

  // By the whole block. What lies past the end of the sequence or of the head becomes zeros.
  template <int rows>
  __device__ __forceinline__ void load(const HeadRows& source, int first_row) const {
    constexpr int kAtOnce = kThreads / kChunks;
    const int row = threadIdx.x / kChunks, chunk = threadIdx.x % kChunks;
    const uint4* own = source.at(first_row + row, chunk);
    UNROLLED(i, rows / kAtOnce) {
      copy_in<16>(&at(row, chunk) + i * kThreads, own + i * kAtOnce * (source.stride / kPack),
                  source.holds(first_row + row + i * kAtOnce, chunk));
    }
  }

  // The first 16 m rows, as left operands.
  template <int m>
  __device__ __forceinline__ void read(Operand (&into)[m][kFragments]) const {
    UNROLLED(r, m)
      UNROLLED(k, kFragments) into[r][k] = Operand::read<false>(address(lane() % 16, lane() / 16, r, k));
  }

  // The dot products of the rows of `a` with the first 16 n rows here.
  template <int m, int n>
  __device__ __forceinline__ void dots(const Operand (&a)[m][kFragments], Sums (&into)[m][n]) const {
    UNROLLED(r, m)
      UNROLLED(c, n) into[r][c] = {};
    UNROLLED(k, kFragments)
      UNROLLED(c, n) {
        const Operand b = Operand::read<false>(address(lane() % 8 + lane() / 16 * 8, lane() / 8 % 2, c, k));
        UNROLLED(r, m) add_product<T>(into[r][c], a[r][k], b);
      }
  }

  // Adds the first 16 n rows here, times `weights`, to the sums.
  template <int m, int n>
  __device__ __forceinline__ void add_weighted(const Sums (&weights)[m][n], Sums (&sums)[m][kFragments]) const {
    UNROLLED(c, n) {
      Operand rounded[m];
      UNROLLED(r, m) rounded[r] = Operand::rounded<T>(weights[r][c]);
      UNROLLED(k, kFragments) {
        const Operand b = Operand::read<true>(address(lane() % 16, lane() / 16, c, k));
        UNROLLED(r, m) add_product<T>(sums[r][k], rounded[r], b);
      }
    }
  }

  // Writes a warp's sums to global memory by way of these rows, which are the warp's own.
  template <int m>
  __device__ __forceinline__ void store(const Sums (&sums)[m][kFragments], const HeadRows& into, int first_row) const {
    UNROLLED(r, m)
      UNROLLED(k, kFragments) {
        const Operand rounded = Operand::rounded<T>(sums[r][k]);
        UNROLLED(i, 4) (&at(kSide * r + lane() / 4 + i % 2 * 8, 2 * k + i / 2).x)[lane() % 4] = rounded.at[i];
      }
    __syncwarp();
    UNROLLED(i, m * kSide * kChunks / 32) {
      const int row = i * (32 / kChunks) + lane() / kChunks, chunk = lane() % kChunks;
      if (into.holds(first_row + row, chunk)) *into.at(first_row + row, chunk) = at(row, chunk);
    }
    __syncwarp();
  }

 private:
  // Of a row and a chunk within fragment (r, k).
  __device__ __forceinline__ uint32_t address(int row, int chunk, int r, int k) const {
    return (uint32_t(__cvta_generic_to_shared(&at(row, chunk))) ^ 32 * k) + r * kSide * kChunks * 16;
  }
};

}  // namespace engine::mma

// A warp's matrices in registers, and the `mma` instructions on them. A fragment is 16 x 16.
#pragma once

#include "cuda/common.cuh"
#include "cuda/unrolled.cuh"

namespace engine::mma {

using namespace cuda;

constexpr int kSide = 16;

__device__ __forceinline__ int lane() { return threadIdx.x % 32; }

// fp32. A thread's element i lies in row lane / 4 + row_of(i), and in column 2 (lane % 4) + column_of(i).
struct Sums {
  float at[8];

  static constexpr __device__ int half_of(int i) { return i / 2 % 2; }
  static constexpr __device__ int row_of(int i) { return 8 * half_of(i); }
  static constexpr __device__ int column_of(int i) { return i / 4 * 8 + i % 2; }
};

// Half values, two to a word, in the places of Sums.
struct Operand {
  uint32_t at[4];

  template <class T>
  static __device__ __forceinline__ Operand rounded(const Sums& sums) {
    const Pack<T> pack = narrow<T>(sums.at);
    return reinterpret_cast<const Operand&>(pack);
  }

  // Each lane gives the shared address of one row of four 8 x 8 matrices.
  template <bool transposed>
  static __device__ __forceinline__ Operand read(uint32_t address) {
    Operand o;
    if constexpr (transposed) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(o.at[0]), "=r"(o.at[1]), "=r"(o.at[2]), "=r"(o.at[3])
                   : "r"(address)
                   : "memory");
    } else {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(o.at[0]), "=r"(o.at[1]), "=r"(o.at[2]), "=r"(o.at[3])
                   : "r"(address)
                   : "memory");
    }
    return o;
  }
};

// Adds a b to eight columns of the sums. sm_75 has instructions of half the depth, and none for bf16.
template <class T>
__device__ __forceinline__ void add_columns(float* sums, const Operand& a, uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
#define MMA(type)                                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, bf16>) {
    MMA("bf16");
  } else {
    MMA("f16");
  }
#undef MMA
#else
  if constexpr (std::is_same_v<T, bf16>) __trap();
  UNROLLED(k, 2) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.at[2 * k]), "r"(a.at[2 * k + 1]), "r"(k ? b1 : b0));
  }
#endif
}

// sums += a b, where the first two words of `b` hold its first eight columns.
template <class T>
__device__ __forceinline__ void add_product(Sums& sums, const Operand& a, const Operand& b) {
  UNROLLED(n, 2) add_columns<T>(sums.at + 4 * n, a, b.at[2 * n], b.at[2 * n + 1]);
}

__device__ __forceinline__ float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace engine::mma

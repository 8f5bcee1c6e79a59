// Rounding to FP8, for the kernels that write it.
#pragma once

#include "cuda/common.cuh"
#include "cuda/unrolled.cuh"
#include "kernels/fp8.h"

namespace engine::cuda {

using kernels::Fp8Format;

// The ops ask for FP8 on Hopper only.
template <Fp8Format format>
__device__ __forceinline__ uint16_t two_fp8(float first, float second) {
  uint16_t bytes = 0;
#if __CUDA_ARCH__ == 900
  if constexpr (format == Fp8Format::e4m3) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(bytes) : "f"(first), "f"(second));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(bytes) : "f"(first), "f"(second));
  }
#endif
  return bytes;
}

// Neighbouring values times `inverse_scale`, in one access.
template <Fp8Format format, int count>
__device__ __forceinline__ void store_fp8(uint8_t* to, const float (&values)[count], float inverse_scale) {
  struct alignas(count) Words {
    uint32_t at[count / 4];
  } words;
  UNROLLED(w, count / 4) {
    const float* four = values + 4 * w;
    words.at[w] = two_fp8<format>(four[0] * inverse_scale, four[1] * inverse_scale) |
                  uint32_t(two_fp8<format>(four[2] * inverse_scale, four[3] * inverse_scale)) << 16;
  }
  *reinterpret_cast<Words*>(to) = words;
}

template <class T>
__device__ __forceinline__ void widen(const uint4& pack, float (&values)[kPack]) {
  UNROLLED(i, kPack) values[i] = float(reinterpret_cast<const Pack<T>&>(pack).at[i]);
}

// Of a thread's part of a row.
struct Extent : kernels::Fp8Extent {
  template <int count>
  __device__ __forceinline__ void add(const float (&values)[count]) {
    UNROLLED(i, count) largest = fmaxf(largest, fabsf(values[i])), squares = fmaf(values[i], values[i], squares);
  }

  // Where a warp holds the whole row. A float without sign is ordered as its bits are.
  __device__ __forceinline__ Extent of_warp() const {
    return {{__uint_as_float(__reduce_max_sync(kWholeWarp, __float_as_uint(largest))), warp_sum(squares)}};
  }

  __device__ __forceinline__ kernels::Fp8Row row(Fp8Format format, int64_t columns) const {
    return {kernels::fp8_scale(largest, format), kernels::norm_of(squares, columns)};
  }
};

}  // namespace engine::cuda

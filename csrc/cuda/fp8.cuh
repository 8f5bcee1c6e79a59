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

// Neighbouring bytes, which move in one access.
template <int count>
struct alignas(count) Fp8Pack {
  uint32_t words[count / 4];

  __device__ __forceinline__ void store(uint8_t* to) const { *reinterpret_cast<Fp8Pack*>(to) = *this; }
};

template <Fp8Format format, int count>
__device__ __forceinline__ Fp8Pack<count> to_fp8(const float (&values)[count], float inverse_scale) {
  Fp8Pack<count> pack;
  UNROLLED(w, count / 4) {
    const float* four = values + 4 * w;
    pack.words[w] = two_fp8<format>(four[0] * inverse_scale, four[1] * inverse_scale) |
                    uint32_t(two_fp8<format>(four[2] * inverse_scale, four[3] * inverse_scale)) << 16;
  }
  return pack;
}

template <class T>
__device__ __forceinline__ void widen(const uint4& pack, float (&values)[kPack]) {
  const uint32_t words[] = {pack.x, pack.y, pack.z, pack.w};
  UNROLLED(i, 4) {
    const float2 pair = widen<T>(words[i]);
    values[2 * i] = pair.x, values[2 * i + 1] = pair.y;
  }
}

// Of a thread's part of a row.
struct Extent : kernels::Fp8Extent {
  template <int count>
  __device__ __forceinline__ void add(const float (&values)[count]) {
    UNROLLED(i, count) largest = fmaxf(largest, fabsf(values[i])), squares = fmaf(values[i], values[i], squares);
  }

  // Where a warp holds the whole row. A float without sign is ordered as its bits are.
  __device__ __forceinline__ Extent of_warp() const {
#if __CUDA_ARCH__ >= 800
    return {{ __uint_as_float(__reduce_max_sync(kWholeWarp, __float_as_uint(largest))), warp_sum(squares) }};
#else
    return {{warp_max(largest), warp_sum(squares)}};
#endif
  }

  __device__ __forceinline__ kernels::Fp8Row row(Fp8Format format, int64_t columns) const {
    return {kernels::fp8_scale(largest, format), kernels::norm_of(squares, columns)};
  }
};

// Best read well before `store_estimated`, since it takes long to come.
__device__ __forceinline__ float estimated_scale(const kernels::Fp8Estimate& of, int64_t row) {
  return of.bytes ? of.rows[row].scale : 0;
}

// Neighbouring values of a row, from element `index` of the matrix on. Without `fits` the scale is known to serve.
template <Fp8Format format, int count>
__device__ __forceinline__ void store_estimated(const float (&values)[count], const kernels::Fp8Estimate& into,
                                                int64_t row, float scale, int64_t index) {
  if (!into.bytes) return;
  const float inverse_scale = __fdividef(1, scale);
  if constexpr (count == 1) {
    into.bytes[index] = two_fp8<format>(values[0] * inverse_scale, 0);
  } else {
    to_fp8<format>(values, inverse_scale).store(into.bytes + index);
  }
  Extent extent;
  extent.add(values);
  if (into.fits) into.fits[row].note(extent.largest * inverse_scale, format);
}

// The first `count` values of a pack, which starts at element `index` of the gradient.
template <class T>
__device__ __forceinline__ void store_rounded(const Pack<T>& pack, int count, bool aligned,
                                              const kernels::Fp8Estimate& into, int token, float scale, int64_t index) {
  float values[kPack];
  widen<T>(reinterpret_cast<const uint4&>(pack), values);
  if (aligned) return store_estimated<Fp8Format::e5m2>(values, into, token, scale, index);
  UNROLLED(j, kPack) {
    const float value[] = {values[j]};
    if (j < count) store_estimated<Fp8Format::e5m2>(value, into, token, scale, index + j);
  }
}

}  // namespace engine::cuda

// What the optimizer shares with the kernels that round weights to FP8. Blocks have kPartThreads.
#pragma once

#include "cuda/fp8.cuh"
#include "kernels/fp8_weights.h"

namespace engine::cuda {

constexpr int kPartThreads = 256;

__device__ __forceinline__ kernels::Fp8Extent most_of_block(kernels::Fp8Extent own) {
  __shared__ kernels::Fp8Extent of_warp[kPartThreads / 32];
  own = {warp_max(own.largest), warp_max(own.squares)};
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = own;
  __syncthreads();
  UNROLLED(warp, kPartThreads / 32) own.widen(of_warp[warp]);
  return own;
}

// As `round_part_on_cpu`, by a whole block.
__device__ __forceinline__ kernels::Fp8Extent round_part(const Values& values, int64_t begin, int64_t end,
                                                         uint8_t* bytes, float scale) {
  constexpr int kStride = kPartThreads * kPack, kPacks = kernels::kFp8Part / kStride;
  const int64_t first = begin + threadIdx.x * kPack;
  uint4 packs[kPacks] = {};
  UNROLLED(p, kPacks) {
    const uint16_t* from = static_cast<const uint16_t*>(values.data) + first + p * kStride;
    if (first + p * kStride < end) packs[p] = *reinterpret_cast<const uint4*>(from);
  }
  kernels::Fp8Extent most;
  UNROLLED(p, kPacks) {
    float own[kPack];
    values.type == Type::bf16 ? widen<bf16>(packs[p], own) : widen<fp16>(packs[p], own);
    if (bytes && first + p * kStride < end) to_fp8<Fp8Format::e4m3>(own, 1 / scale).store(bytes + first + p * kStride);
    Extent extent;
    extent.add(own);
    most.widen({extent.largest, warp_sum<kernels::kFp8Span / kPack>(extent.squares)});
  }
  return most_of_block(most);
}

}  // namespace engine::cuda

// The gradient of the position queries and keys. Each block sums its own share in global memory, in the order in which
// its registers hold the values. An element is only ever touched by one thread, so its sum has a fixed order even where
// the memory system does the adding. A last kernel adds up the blocks' shares.
#pragma once

#include "cuda/disentangled/tiles.cuh"

namespace engine::disentangled {

// Of one block of offsets.
struct StoredSums {
  float4 chunks[8][kThreads];
};

// The scratch memory is [2, parts, heads, blocks of offsets]. This gives those of block 0.
__device__ inline StoredSums* sums_of(const kernels::DisentangledBackward& call, bool of_keys, int part, int parts,
                                      int head) {
  const AttentionProblem& problem = call.args.problem;
  const int number = (of_keys * parts + part) * problem.heads + head, blocks = problem.relative.distances.blocks;
  return static_cast<StoredSums*>(call.scratch) + (2 * int64_t(number) + 1) * blocks;
}

template <bool of_keys>
class PositionSums {
 public:
  __device__ explicit PositionSums(const kernels::DisentangledBackward& call) : call_(call) {}

  // `sums` are those of the warp's offsets in the block that the item's `step` completed. Steps come in order.
  __device__ __forceinline__ void add(Strip& sums, const Item& item, int step) {
    const int block = distances().clamped(step - 1 - item.tile);
    const bool repeats = step > 0 && block == distances().clamped(step - 2 - item.tile);
    float4* own = place_of(block);
    if (repeats || written_.holds(block)) {
#if __CUDA_ARCH__ >= 900
      UNROLLED(i, 8) {
        asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(own + i * kThreads), "f"(sums[4 * i]),
                     "f"(sums[4 * i + 1]), "f"(sums[4 * i + 2]), "f"(sums[4 * i + 3])
                     : "memory");
      }
      return;
#else
      UNROLLED(i, 8) {
        const float4 before = __ldcg(own + i * kThreads);
        sums[4 * i] += before.x, sums[4 * i + 1] += before.y, sums[4 * i + 2] += before.z, sums[4 * i + 3] += before.w;
      }
#endif
    }
    UNROLLED(i, 8) __stcg(own + i * kThreads, {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]});
  }

  __device__ void end_item(const Item& item) {
    written_ = {min(written_.begin, distances().clamped(-1 - item.tile)),
                max(written_.end, distances().clamped(item.tiles() - 1 - item.tile) + 1)};
  }

  __device__ void zero_the_rest() {
    for (int block = -distances().blocks; block < distances().blocks; ++block) {
      if (written_.holds(block)) continue;
      UNROLLED(i, 8) __stcg(place_of(block) + i * kThreads, {});
    }
  }

 private:
  __device__ const kernels::Distances& distances() const { return call_.args.problem.relative.distances; }
  __device__ float4* place_of(int block) const {
    return sums_of(call_, of_keys, blockIdx.y, gridDim.y, blockIdx.x)[block].chunks[0] + threadIdx.x;
  }

  const kernels::DisentangledBackward& call_;
  Range written_{0, 0};  // by the items before this one, each of which wrote blocks -1 and 0
};

// The grid is [8 chunks of each block of offsets, heads, 2].
static __global__ void __launch_bounds__(kThreads)
    add_position_sums(const __grid_constant__ kernels::DisentangledBackward call, int parts) {
  const AttentionProblem& problem = call.args.problem;
  const kernels::Distances& distances = problem.relative.distances;
  const int chunk = blockIdx.x % 8, block = int(blockIdx.x / 8) - distances.blocks, head = blockIdx.y;
  const bool of_keys = blockIdx.z;
  if (8 * chunk >= problem.head_size) return;
  float4 total{};
#pragma unroll 8
  for (int part = 0; part < parts; ++part) {
    const float4 own = __ldcs(&sums_of(call, of_keys, part, parts, head)[block].chunks[chunk][threadIdx.x]);
    total.x += own.x, total.y += own.y, total.z += own.z, total.w += own.w;
  }
  const float scale = problem.scale * problem.dropout.scale;
  UNROLLED(half, 2) {
    const int offset = threadIdx.x / 32 * kSide + lane() / 4 + 8 * half;
    const int64_t row = distances.first_row(block, of_keys) + (of_keys ? offset : -offset);
    float* first = call.args.d_relative + ((2 * row + !of_keys) * problem.heads + head) * problem.head_size;
    reinterpret_cast<float2*>(first)[4 * chunk + lane() % 4] = {scale * (half ? total.z : total.x),
                                                                scale * (half ? total.w : total.y)};
  }
}

}  // namespace engine::disentangled

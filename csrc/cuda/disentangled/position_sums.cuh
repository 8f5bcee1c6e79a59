// One block's partial sum of the gradient of the position queries or keys. An element is only ever touched by one
// thread, so its sum has a fixed order even where the memory system does the adding.
#pragma once

#include "cuda/disentangled/tiles.cuh"

namespace engine::disentangled {

template <bool of_keys>
class PositionSums {
 public:
  __device__ PositionSums(const kernels::AttentionBackward& args, int warp) : args_(args), warp_(warp) {}

  // `sums` are those of the warp's offsets in the block that the item's `step` completed. Steps come in order.
  __device__ __forceinline__ void add(Strip& sums, const Item& item, int step) {
    const int block = distances().clamped(step - 1 - item.tile);
    const bool repeats = step > 0 && block == distances().clamped(step - 2 - item.tile);
    const float scale = args_.problem.scale * args_.problem.dropout.scale;
    UNROLLED(i, 32) sums[i] *= scale;
    if (repeats || written_.holds(block)) {
      for_each_pair(block, [&](float2* place, int i) { add_pair(place, {sums[i], sums[i + 1]}); });
    } else {
      for_each_pair(block, [&](float2* place, int i) { __stcg(place, {sums[i], sums[i + 1]}); });
    }
  }

  __device__ void end_item(const Item& item) {
    written_ = {min(written_.begin, distances().clamped(-1 - item.tile)),
                max(written_.end, distances().clamped(item.tiles() - 1 - item.tile) + 1)};
  }

  __device__ void zero_the_rest() {
    for (int block = -distances().blocks; block < distances().blocks; ++block) {
      if (!written_.holds(block)) for_each_pair(block, [](float2* place, int) { __stcg(place, {}); });
    }
  }

 private:
  __device__ const kernels::Distances& distances() const { return args_.problem.relative.distances; }

  static __device__ __forceinline__ void add_pair(float2* place, float2 pair) {
#if __CUDA_ARCH__ >= 900
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(place), "f"(pair.x), "f"(pair.y) : "memory");
#else
    atomicAdd(&place->x, pair.x), atomicAdd(&place->y, pair.y);
#endif
  }

  template <class Body>
  __device__ __forceinline__ void for_each_pair(int block, const Body& body) const {
    const AttentionProblem& problem = args_.problem;
    UNROLLED(half, 2) {
      const int offset = kSide * warp_ + lane() / 4 + 8 * half;
      const int row =
          blockIdx.y * distances().rows() + distances().first_row(block, of_keys) + (of_keys ? offset : -offset);
      float* first =
          args_.d_relative + ((2 * int64_t(row) + !of_keys) * problem.heads + blockIdx.x) * problem.head_size;
      UNROLLED(n, 8) {
        if (8 * n < problem.head_size) body(reinterpret_cast<float2*>(first) + 4 * n + lane() % 4, 4 * n + 2 * half);
      }
    }
  }

  const kernels::AttentionBackward& args_;
  int warp_;
  Range written_{0, 0};  // by the items before this one, each of which wrote blocks -1 and 0
};

}  // namespace engine::disentangled

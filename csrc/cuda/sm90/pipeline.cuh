// Moving tiles from global to shared memory with TMA, through rings of buffers that mbarriers guard.
#pragma once

#include "cuda/sm90/tensor_map.cuh"
#include "kernels/attention.h"

namespace engine::sm90 {

__device__ __forceinline__ int lane() { return threadIdx.x % 32; }
// For code outside the inner loops. The compiler would work out its addresses once and spill them, and L1 does not keep
// those.
__device__ __forceinline__ int lane_anew() {
  int number;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(number));
  return number;
}
// Tells the compiler that the whole warp agrees on a value, so that branches on it need not wait for stragglers.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(cuda::kWholeWarp, value, 0); }
__device__ __forceinline__ int warp_index() { return uniform(threadIdx.x / 32); }
__device__ __forceinline__ uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Whole warps arrive, each lane for itself. One lane for all would be 3% faster, but racecheck cannot follow that.
class Barrier {
 public:
  __device__ void init(int warps) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(32 * warps) : "memory");
  }
  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // The phase also waits for `bytes` from TMA.
  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(lane() == 0 ? bytes : 0)
                 : "memory");
  }
  __device__ void wait(uint32_t parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }

 private:
  uint64_t state_;
};

// A warp's place in a ring. Every warp that uses the ring steps through all of its turns.
template <int slots>
struct Turn {
  uint32_t count = 0;  // modulo 2 slots

  __device__ uint32_t slot() const { return (slots & (slots - 1)) == 0 ? count % slots : min(count, count - slots); }
  __device__ uint32_t parity() const { return count >= slots; }
  __device__ Turn operator+(uint32_t turns) const { return {(count + turns) % (2 * slots)}; }
  __device__ void operator++() { count = count == 2 * slots - 1 ? 0 : count + 1; }
};

template <int slots>
class Ring {
 public:
  __device__ void init(int writing_warps, int reading_warps) {
    for (int slot = 0; slot < slots; ++slot) full_[slot].init(writing_warps), empty_[slot].init(reading_warps);
  }
  __device__ void wait_empty(Turn<slots> turn) { empty_[turn.slot()].wait(turn.parity() ^ 1); }
  __device__ Barrier& full(Turn<slots> turn) { return full_[turn.slot()]; }
  __device__ void wait_full(Turn<slots> turn) { full_[turn.slot()].wait(turn.parity()); }
  __device__ void release(Turn<slots> turn) { empty_[turn.slot()].arrive(); }

 private:
  Barrier full_[slots], empty_[slots];
};

// Makes ordinary writes to shared memory visible to TMA and to the tensor cores: the thread's own, and those that a
// barrier has shown it. It takes hundreds of cycles while products run, so it belongs on the side that has time.
__device__ __forceinline__ void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <int count>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(count));
}
template <int count>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(count));
}

// 64 x 64 half values. A row is eight chunks of 16 bytes, swizzled as TMA and the tensor cores expect.
constexpr int kSide = 64;
struct alignas(1024) Tile {
  uint4 chunks[kSide][8];

  __device__ uint4& at(int row, int chunk) { return chunks[row][chunk ^ row % 8]; }
};

// The tiles of a contiguous [tokens, heads, head_size] of half values. What lies past the end of a sequence or
// of a head reads as zeros.
struct TileSource {
  // The copy engine fills in zeros past the end of a dimension, and that must be the end of the sequence, or a NaN in
  // the next one would reach this one. So a sequence lies at the very end of a dimension of kRows. A second one adds
  // the token at which it ends, and a third takes kRows off again, by wrapping around 2^64.
  static constexpr int kRows = 1 << 30;

  CUtensorMap map;

  TileSource(const void* tensor, uint64_t tokens, uint64_t heads, uint64_t head_size) {
    const uint64_t row = 2 * head_size * heads;
    map = tensor_map<5>(tensor, {head_size, heads, kRows, tokens + 1, kRows + 1},
                        {2 * head_size, row, row, (1ull << 34) - row}, {kSide, 1, kSide, 1, 1});
  }

  // 64 tokens of a head, from the sequence's token `row` on, as a tile for each strip of 64 columns. Called by a whole
  // warp.
  template <int strips>
  __device__ void load(Tile (&into)[strips], const kernels::Span& sequence, int row, int head, Barrier& done) const {
    for (int strip = 0; strip < strips && lane() == 0; ++strip) {
      asm volatile(
          "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, "
          "{%2, %3, %4, %5, %6}], [%7];" ::"r"(shared_address(into + strip)),
          "l"(&map), "r"(strip * kSide), "r"(head), "r"(kRows - sequence.length + row),
          "r"(sequence.first + sequence.length), "r"(kRows), "r"(shared_address(&done))
          : "memory");
    }
  }
};

// Called by a whole warp.
template <class Object>
__device__ __forceinline__ void copy_in(Object& into, const Object& from, Barrier& done) {
  if (lane() != 0) return;
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(&into)),
               "l"(&from), "n"(sizeof(Object)), "r"(shared_address(&done))
               : "memory");
}

template <class Shared, auto kernel, class Parameters>
void launch(int blocks, int threads, const Parameters& parameters, const Gpu& gpu) {
  static_assert(sizeof(Shared) <= 227 * 1024);
  cuda::reserve_shared_memory<kernel>(sizeof(Shared), gpu);
  kernel<<<blocks, threads, sizeof(Shared), gpu.stream>>>(parameters);
  cuda::check_launch("a Hopper attention kernel");
}

}  // namespace engine::sm90

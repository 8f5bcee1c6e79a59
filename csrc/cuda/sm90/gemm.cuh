// A persistent ping-pong GEMM. One warp copies operands into a ring of stages, and two warpgroups take turns at the
// tensor cores, so that the epilogue of one runs beside the products of the other.
//
// Its user brings the epilogue: a class with `Stage`, `Arguments` and `Shared`, made once for each warp.
// `start(tile, sums)` runs before a tile's products, and sets the sums if `kStartsSums`; `finish(tile, sums)` after.
// In FP8 it also has `work_aside`, for the three warps that are idle.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "cuda/sm90/gemm_schedule.cuh"

namespace engine::sm90::gemm {

using cutlass::arch::NamedBarrier;

constexpr int kGroups = 2, kGroupWarps = 4, kGroupThreads = 32 * kGroupWarps, kWarps = kGroups * kGroupWarps;
constexpr int kThreads = (kGroups + 1) * kGroupThreads;
constexpr int kSharedBytes = 227 * 1024 - 256 - sizeof(TileQueue);  // beside the ring's barriers and the queue
// Named barriers, one of each kind for each warpgroup.
constexpr int kTurnBarrier = 0, kEpilogueBarrier = kGroups;

// Memory that the kernel will read, and may ask the L2 cache for while the kernel before still runs.
struct Prefetch {
  const char* data = nullptr;
  int bytes = 0;  // a multiple of 16

  // By one warp of each block.
  __device__ __forceinline__ void start() const {
    constexpr int kPiece = 4096;
    for (int first = (threadIdx.x % 32 * gridDim.x + blockIdx.x) * kPiece; first < bytes;
         first += 32 * gridDim.x * kPiece) {
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(data + first), "r"(min(kPiece, bytes - first)));
    }
  }
};

// A launch of several products brings types of its own for the operands, the schedule and a tile.
template <class Operands>
__device__ __forceinline__ const Operands& operands_of(const Operands& operands, Corner) {
  return operands;
}

// The queue ends with the count of tiles for one group, and with this for the other.
constexpr int kAfterTheEnd = INT32_MAX;

template <class Epilogue>
struct Block {
  using Stage = typename Epilogue::Stage;
  static constexpr int kStages = (kSharedBytes - sizeof(typename Epilogue::Shared)) / sizeof(Stage);

  // A place in the ring.
  struct Cursor {
    uint32_t count;

    __device__ int stage() const { return count % kStages; }
    __device__ uint32_t phase() const { return count / kStages % 2; }
  };

  Stage stages[kStages];
  typename Epilogue::Shared of_epilogue;
  uint64_t full[kStages], empty[kStages];
  TileQueue queue;
  static_assert(kStages + 4 <= TileQueue::kSlots);

  __device__ __forceinline__ void initialize() {
    for (int stage = 0; stage < kStages; ++stage) {
      Barrier::init(&full[stage], 1);
      Barrier::init(&empty[stage], kCluster * kGroupWarps);
    }
    queue.initialize();
    of_epilogue.initialize();
    cutlass::arch::fence_barrier_init();
  }

  template <class Operands, class Schedule>
  __device__ __forceinline__ void produce(const Operands& operands, const Schedule& schedule,
                                          const TileCounter& source) {
    const bool leads = blockIdx.x % kCluster == 0;
    Cursor cursor{0};
    uint32_t place = 0;
    for (int index; (index = queue.await(place)) < source.tiles; ++place) {
      const auto tile = schedule.tile(index);
      // The next tile's number takes a while to come, so a few loads go first.
      const int next = leads ? source.next() : 0;
#pragma unroll 1
      for (int step = 0; step < schedule.steps; ++step, ++cursor.count) {
        Barrier::wait(&empty[cursor.stage()], cursor.phase() ^ 1);
        stages[cursor.stage()].load(operands_of(operands, tile), tile, step * kTileDepth, &full[cursor.stage()]);
        if (leads && step == min(3, schedule.steps - 1)) queue.announce(place + 1, min(next, source.tiles));
      }
    }
    if (leads) queue.announce(place + 1, kAfterTheEnd);
    // A block must outlive the other's last write to its queue, and last arrival at its barriers.
    queue.await(place + 1);
    for (int i = 0; i < kStages; ++i, ++cursor.count) Barrier::wait(&empty[cursor.stage()], cursor.phase() ^ 1);
  }

  template <class Schedule>
  __device__ __forceinline__ void consume(const Schedule& schedule, int tiles, Epilogue&& epilogue, int group) {
    const int lane = threadIdx.x % 32;
    const auto release = [&](Cursor used) { Barrier::arrive(&empty[used.stage()], lane, lane < kCluster); };
    for (uint32_t place = group;; place += kGroups) {
      const auto await_turn = [&] {
        if (place > 0) NamedBarrier::sync(kGroups * kGroupThreads, kTurnBarrier + group);
      };
      const int index = __shfl_sync(kWholeWarp, queue.await(place), 0);
      if (index >= tiles) {
        if (index != kAfterTheEnd) await_turn();  // which the other group has passed on
        break;
      }
      const auto tile = schedule.tile(index);
      Accumulators<Epilogue::kSlabs> sums;
      epilogue.start(tile, sums);
      pin(sums);
      await_turn();
      Cursor cursor{place * schedule.steps};
#pragma unroll 1
      for (int step = 0; step < schedule.steps; ++step, ++cursor.count) {
        Barrier::wait(&full[cursor.stage()], cursor.phase());
        stages[cursor.stage()].multiply(sums, Epilogue::kStartsSums || step > 0);
        cute::warpgroup_wait<1>();
        if (step > 0) release({cursor.count - 1});
      }
      NamedBarrier::arrive(kGroups * kGroupThreads, kTurnBarrier + 1 - group);
      cute::warpgroup_wait<0>();
      pin(sums);
      release({cursor.count - 1});
      epilogue.finish(tile, sums);
    }
    cute::tma_store_wait<0>();
  }
};

template <class Epilogue, class Operands, class Schedule>
__global__ void __cluster_dims__(kCluster, 1, 1) __launch_bounds__(kThreads, 1)
    hopper_gemm(const __grid_constant__ Operands operands, const __grid_constant__ Schedule schedule,
                const __grid_constant__ typename Epilogue::Arguments arguments,
                const __grid_constant__ TileCounter source, const Prefetch prefetch) {
  extern __shared__ __align__(1024) char memory[];
  auto& block = *reinterpret_cast<Block<Epilogue>*>(memory);
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);  // a shuffle tells the compiler that it is uniform
  const bool takes_tiles = threadIdx.x == 32 * (kWarps + 1) && blockIdx.x % kCluster == 0;
  const int first_index = takes_tiles ? source.first() : 0;
  if (threadIdx.x == 0) {
    const auto& first = operands_of(operands, decltype(schedule.tile(0)){});
    cute::prefetch_tma_descriptor(&first.a);
    cute::prefetch_tma_descriptor(&first.weight);
    block.initialize();
  }
  if (warp == 1) prefetch.start();
  __syncwarp();
  cute::cluster_sync();
  if (takes_tiles) block.queue.announce(0, min(first_index, source.tiles));
  __syncwarp();
  await_earlier_kernels();  // all of the above may overlap the end of the kernel before
  constexpr bool kAside = Epilogue::Stage::kFp8;
  if (warp >= kWarps) {
    cutlass::arch::warpgroup_reg_dealloc<kAside ? 40 : 24>();
    if (warp == kWarps) {
      if (cute::elect_one_sync()) block.produce(operands, schedule, source);
    } else if constexpr (kAside) {
      Epilogue::work_aside(arguments, block.of_epilogue, warp - kWarps - 1);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<kAside ? 232 : 240>();
    block.consume(schedule, source.tiles, Epilogue{arguments, block.of_epilogue, warp}, warp / kGroupWarps);
  }
}

template <class Epilogue, class Operands, class Schedule>
void launch(const Operands& operands, const Schedule& schedule, const typename Epilogue::Arguments& arguments,
            const Gpu& gpu, Prefetch prefetch = {}) {
  const int tiles = schedule.tiles(), clusters = std::min(tiles, gpu.multiprocessors / kCluster);
  const TileCounter source{tiles > clusters ? WorkCounter(gpu) : WorkCounter(), tiles};
  constexpr auto kernel = hopper_gemm<Epilogue, Operands, Schedule>;
  static_assert(sizeof(Block<Epilogue>) <= 227 * 1024);
  reserve_shared_memory<kernel>(sizeof(Block<Epilogue>), gpu);
  launch_early("hopper_gemm", kernel, kCluster * clusters, kThreads, sizeof(Block<Epilogue>), gpu, operands, schedule,
               arguments, source, prefetch);
}

}  // namespace engine::sm90::gemm

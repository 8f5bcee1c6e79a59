// A persistent ping-pong GEMM. One warp copies operands into a ring of stages, and two warpgroups take turns at the
// tensor cores, so that the epilogue of one runs beside the products of the other.
//
// Its user brings the epilogue: a class with `Stage`, `Arguments` and `Shared`, made once for each warp.
// `start(tile, sums)` runs before a tile's products, and sets the sums if `kStartsSums`; `finish(tile, sums)` after.
// In FP8 it also has `work_aside`, for the three warps that are idle.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "cuda/sm90/gemm_mainloop.cuh"
#include "cuda/sm90/overlap.cuh"

namespace engine::sm90::gemm {

using cutlass::arch::NamedBarrier;

constexpr int kGroups = 2, kGroupWarps = 4, kGroupThreads = 32 * kGroupWarps, kWarps = kGroups * kGroupWarps;
constexpr int kThreads = (kGroups + 1) * kGroupThreads;
constexpr int kSharedBytes = 227 * 1024 - 256;  // beside the ring's barriers
// Named barriers, one of each kind for each warpgroup.
constexpr int kTurnBarrier = 0, kEpilogueBarrier = kGroups;

// Which tiles a cluster takes: its own number, and from there every `count_clusters()`-th.
struct Schedule {
  int tile_rows, row_tiles, column_tiles;  // a cluster's two tiles count as one
  int steps;                               // of kTileDepth

  static Schedule of(int rows, int columns, int depth, int tile_rows) {
    return {tile_rows, int(ceil_div(rows, tile_rows)), int(ceil_div(columns, kCluster * kTileColumns)),
            int(ceil_div(depth, kTileDepth))};
  }

  __host__ __device__ int tiles() const { return row_tiles * column_tiles; }

  // Tiles go row by row through a band of columns whose weights stay in the L2 cache.
  __device__ Corner tile(int index) const {
    constexpr int kBand = 16;
    const int first = index / (kBand * row_tiles) * kBand, width = min(kBand, column_tiles - first);
    const int within = index - first * row_tiles, rank = blockIdx.x % kCluster;
    return {within / width * tile_rows, ((first + within % width) * kCluster + rank) * kTileColumns};
  }
};

__device__ __forceinline__ int count_clusters() { return gridDim.x / kCluster; }

// A launch of several products brings types of its own for the operands, the schedule and a tile.
template <class Operands>
__device__ __forceinline__ const Operands& operands_of(const Operands& operands, Corner) {
  return operands;
}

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

  __device__ __forceinline__ void initialize() {
    for (int stage = 0; stage < kStages; ++stage) {
      Barrier::init(&full[stage], 1);
      Barrier::init(&empty[stage], kCluster * kGroupWarps);
    }
    of_epilogue.initialize();
    cutlass::arch::fence_barrier_init();
  }

  template <class Operands, class Schedule>
  __device__ __forceinline__ void produce(const Operands& operands, const Schedule& schedule) {
    Cursor cursor{0};
    for (int index = blockIdx.x / kCluster; index < schedule.tiles(); index += count_clusters()) {
      const auto tile = schedule.tile(index);
#pragma unroll 1
      for (int step = 0; step < schedule.steps; ++step, ++cursor.count) {
        Barrier::wait(&empty[cursor.stage()], cursor.phase() ^ 1);
        stages[cursor.stage()].load(operands_of(operands, tile), tile, step * kTileDepth, &full[cursor.stage()]);
      }
    }
    // A block must outlive the other's last arrival at its barriers.
    for (int i = 0; i < kStages; ++i, ++cursor.count) Barrier::wait(&empty[cursor.stage()], cursor.phase() ^ 1);
  }

  template <class Schedule>
  __device__ __forceinline__ void consume(const Schedule& schedule, Epilogue&& epilogue, int group) {
    const int clusters = count_clusters(), lane = threadIdx.x % 32;
    const auto release = [&](Cursor used) { Barrier::arrive(&empty[used.stage()], lane, lane < kCluster); };
    Cursor cursor{uint32_t(group * schedule.steps)};
    for (int index = blockIdx.x / kCluster + group * clusters; index < schedule.tiles(); index += kGroups * clusters) {
      const auto tile = schedule.tile(index);
      Accumulators<Epilogue::kSlabs> sums;
      epilogue.start(tile, sums);
      pin(sums);
      if (index >= clusters) NamedBarrier::sync(kGroups * kGroupThreads, kTurnBarrier + group);
#pragma unroll 1
      for (int step = 0; step < schedule.steps; ++step, ++cursor.count) {
        Barrier::wait(&full[cursor.stage()], cursor.phase());
        stages[cursor.stage()].multiply(sums, Epilogue::kStartsSums || step > 0);
        cute::warpgroup_wait<1>();
        if (step > 0) release({cursor.count - 1});
      }
      if (index + clusters < schedule.tiles()) NamedBarrier::arrive(kGroups * kGroupThreads, kTurnBarrier + 1 - group);
      cute::warpgroup_wait<0>();
      pin(sums);
      release({cursor.count - 1});
      cursor.count += schedule.steps;  // those of the other group
      epilogue.finish(tile, sums);
    }
    cute::tma_store_wait<0>();
  }
};

template <class Epilogue, class Operands, class Schedule>
__global__ void __cluster_dims__(kCluster, 1, 1) __launch_bounds__(kThreads, 1)
    hopper_gemm(const __grid_constant__ Operands operands, const __grid_constant__ Schedule schedule,
                const __grid_constant__ typename Epilogue::Arguments arguments) {
  extern __shared__ __align__(1024) char memory[];
  auto& block = *reinterpret_cast<Block<Epilogue>*>(memory);
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);  // a shuffle tells the compiler that it is uniform
  if (threadIdx.x == 0) {
    const auto& first = operands_of(operands, decltype(schedule.tile(0)){});
    cute::prefetch_tma_descriptor(&first.a);
    cute::prefetch_tma_descriptor(&first.weight);
    block.initialize();
  }
  __syncwarp();
  cute::cluster_sync();
  cudaGridDependencySynchronize();  // all of the above may overlap the end of the kernel before
  constexpr bool kAside = Epilogue::Stage::kFp8;
  if (warp >= kWarps) {
    cutlass::arch::warpgroup_reg_dealloc<kAside ? 40 : 24>();
    if (warp == kWarps) {
      if (cute::elect_one_sync()) block.produce(operands, schedule);
    } else if constexpr (kAside) {
      Epilogue::work_aside(arguments, block.of_epilogue, warp - kWarps - 1);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<kAside ? 232 : 240>();
    block.consume(schedule, Epilogue{arguments, block.of_epilogue, warp}, warp / kGroupWarps);
  }
}

template <class Epilogue, class Operands, class Schedule>
void launch(const Operands& operands, const Schedule& schedule, const typename Epilogue::Arguments& arguments,
            const Gpu& gpu) {
  const dim3 grid(kCluster * std::min(schedule.tiles(), gpu.multiprocessors / kCluster));
  constexpr auto kernel = hopper_gemm<Epilogue, Operands, Schedule>;
  reserve_shared_memory<kernel>(sizeof(Block<Epilogue>), gpu);
  launch_early("hopper_gemm", kernel, grid, kThreads, sizeof(Block<Epilogue>), gpu, operands, schedule, arguments);
}

}  // namespace engine::sm90::gemm

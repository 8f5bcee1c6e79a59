// A persistent ping-pong GEMM that leaves the epilogue to its user. One warp copies operands into a ring of stages,
// and two warpgroups take turns at the tensor cores, so that one's epilogue runs beside the other's products.
//
// It is made of CUTLASS's instruction layer. The collectives above that would need a kernel for each activation.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/copy_sm90_tma.hpp>
#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "cuda/sm90/tensor_map.cuh"
#include "kernels/fused_gemm.h"

namespace engine::cuda::sm90::gemm {

using cute::SM90::GMMA::Major;
using cutlass::arch::NamedBarrier;
using Barrier = cutlass::arch::ClusterTransactionBarrier;

constexpr bool kShareA = true;
constexpr int kTileRows = kernels::FusedGemm::kTileRows, kTileColumns = kernels::FusedGemm::kTileColumns;
constexpr int kTileDepth = kBoxColumns;
constexpr int kSlabRows = 64, kSlabs = kTileRows / kSlabRows;  // a slab is what one instruction multiplies
constexpr int kStrips = kTileColumns / kBoxColumns;
constexpr int kStages = 160 * 1024 / ((kTileRows + kTileColumns) * kBoxRowBytes);
constexpr int kGroupThreads = 128, kGroupWarps = 4, kGroups = 2;
// Two blocks work on neighbouring tiles of the same rows. Each loads half of those rows, for both.
constexpr int kCluster = 2;
constexpr int kClusterRows = kShareA ? kTileRows : kCluster * kTileRows;
constexpr int kClusterColumns = kShareA ? kCluster * kTileColumns : kTileColumns;
// Named barriers, one of each kind for each warpgroup.
constexpr int kTurnBarrier = 0, kEpilogueBarrier = kGroups;

// Element 4j + 2r + c of a slab lies in row 16 warp + lane / 4 + 8r and column 8j + 2 (lane % 4) + c.
using Accumulators = float[kSlabs][kTileColumns / 2];

struct Tile {
  int row, column;
};

struct Problem {
  CUtensorMap a, weight;
  int row_tiles, column_tiles, steps;  // the tiles are a cluster's; a step is kTileDepth deep

  __host__ __device__ int tiles() const { return row_tiles * column_tiles; }

  // Tiles go row by row through a band of columns whose weights stay in the L2 cache.
  __device__ Tile tile(int index) const {
    constexpr int kBand = 16;
    const int first = index / (kBand * row_tiles) * kBand, width = min(kBand, column_tiles - first);
    const int within = index - first * row_tiles, rank = blockIdx.x % kCluster;
    return {within / width * kClusterRows + (kShareA ? 0 : rank * kTileRows),
            (first + within % width) * kClusterColumns + (kShareA ? rank * kTileColumns : 0)};
  }
};

struct Stage {
  alignas(1024) char a[kTileRows * kBoxRowBytes];
  alignas(1024) char weight[kTileColumns * kBoxRowBytes];
};

template <class Epilogue>
struct Shared {
  Stage stages[kStages];
  typename Epilogue::Shared epilogue;
  Barrier::ValueType full[kStages], empty[kStages];
};

// A place in the ring of stages.
struct Cursor {
  uint32_t count = 0;

  __device__ int stage() const { return count % kStages; }
  __device__ uint32_t phase() const { return count / kStages % 2; }
};

template <bool shared>
__device__ __forceinline__ void load_box(const CUtensorMap& map, uint64_t* full, char* into, int row, int column,
                                         int rows) {
  constexpr auto kHint = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
  if constexpr (shared) {
    const int first = blockIdx.x % kCluster * (rows / kCluster);
    cute::SM90_TMA_LOAD_MULTICAST_2D::copy(&map, full, (1 << kCluster) - 1, kHint, into + first * kBoxRowBytes, column,
                                           row + first);
  } else {
    cute::SM90_TMA_LOAD_2D::copy(&map, full, kHint, into, column, row);
  }
}

template <class Epilogue>
__device__ __forceinline__ void produce(const Problem& problem, Shared<Epilogue>& shared) {
  Cursor cursor;
  for (int index = blockIdx.x / kCluster; index < problem.tiles(); index += gridDim.x / kCluster) {
    const Tile tile = problem.tile(index);
    for (int depth = 0; depth < problem.steps * kTileDepth; depth += kTileDepth, ++cursor.count) {
      Stage& stage = shared.stages[cursor.stage()];
      uint64_t* full = &shared.full[cursor.stage()];
      Barrier::wait(&shared.empty[cursor.stage()], cursor.phase() ^ 1);
      Barrier::arrive_and_expect_tx(full, sizeof(Stage));
      load_box<kShareA>(problem.a, full, stage.a, tile.row, depth, kTileRows);
      if constexpr (Epilogue::kWeightMajor == Major::K) {
        load_box<!kShareA>(problem.weight, full, stage.weight, tile.column, depth, kTileColumns);
      } else {
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          load_box<!kShareA>(problem.weight, full, stage.weight + strip * kTileDepth * kBoxRowBytes, depth,
                             tile.column + strip * kBoxColumns, kTileDepth);
        }
      }
    }
  }
  // A block must outlive the other's last arrival at its barriers.
  for (int i = 0; i < kStages; ++i, ++cursor.count) Barrier::wait(&shared.empty[cursor.stage()], cursor.phase() ^ 1);
}

// How wgmma finds an operand in swizzled boxes. Adding n moves it by 16 n bytes.
__device__ __forceinline__ uint64_t describe(const char* boxes) {
  cute::GmmaDescriptor descriptor;
  descriptor.bitfield.layout_type_ = uint8_t(cute::SM90::GMMA::LayoutType::B128);
  descriptor.bitfield.stride_byte_offset_ = 8 * kBoxRowBytes / 16;
  descriptor.bitfield.leading_byte_offset_ = kTileDepth * kBoxRowBytes / 16;  // between strips; unused when K-major
  return descriptor.desc_ + cute::cast_smem_ptr_to_uint(boxes) % (1 << 18) / 16;
}

template <class T, Major major, size_t... i>
__device__ __forceinline__ void multiply_slab(uint64_t a, uint64_t b, float (&sums)[sizeof...(i)], bool add,
                                              std::index_sequence<i...>) {
  namespace gmma = cute::SM90::GMMA;
  using Instruction = std::conditional_t<std::is_same_v<T, bf16>, gmma::MMA_64x128x16_F32BF16BF16_SS<Major::K, major>,
                                         gmma::MMA_64x128x16_F32F16F16_SS<Major::K, major>>;
  Instruction::fma(a, b, sums[i]..., add ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
}

// Keeps the compiler from moving reads and writes of the accumulators in among the asynchronous products.
__device__ __forceinline__ void pin(Accumulators& sums) {
#pragma unroll
  for (auto& slab : sums) {
#pragma unroll
    for (float& sum : slab) cute::warpgroup_fence_operand(sum);
  }
}

template <class T, Major major>
__device__ __forceinline__ void multiply_stage(const Stage& stage, Accumulators& sums, bool add) {
  constexpr int kDepth = 16;  // of an instruction
  constexpr int kAlongRow = kDepth * sizeof(T) / 16, kAcrossRows = kDepth * kBoxRowBytes / 16;
  const uint64_t a = describe(stage.a), b = describe(stage.weight);
  cute::warpgroup_arrive();
#pragma unroll
  for (int k = 0; k < kTileDepth / kDepth; ++k) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      multiply_slab<T, major>(a + slab * (kSlabRows * kBoxRowBytes / 16) + k * kAlongRow,
                              b + k * (major == Major::K ? kAlongRow : kAcrossRows), sums[slab], add || k > 0,
                              std::make_index_sequence<kTileColumns / 2>());
    }
  }
  cute::warpgroup_commit_batch();
}

template <class T, class Epilogue>
__device__ __forceinline__ void consume(const Problem& problem, Shared<Epilogue>& shared, Epilogue epilogue,
                                        int group) {
  const int clusters = gridDim.x / kCluster, lane = threadIdx.x % 32;
  const auto release = [&](Cursor used) { Barrier::arrive(&shared.empty[used.stage()], lane, lane < kCluster); };
  Cursor cursor{uint32_t(group * problem.steps)};
  for (int index = blockIdx.x / kCluster + group * clusters; index < problem.tiles(); index += kGroups * clusters) {
    const Tile tile = problem.tile(index);
    Accumulators sums;
    epilogue.start(tile, sums);
    pin(sums);
    if (index >= clusters) NamedBarrier::sync(kGroups * kGroupThreads, kTurnBarrier + group);
#pragma unroll 1
    for (int step = 0; step < problem.steps; ++step, ++cursor.count) {
      Barrier::wait(&shared.full[cursor.stage()], cursor.phase());
      multiply_stage<T, Epilogue::kWeightMajor>(shared.stages[cursor.stage()], sums, Epilogue::kStartsSums || step > 0);
      cute::warpgroup_wait<1>();
      if (step > 0) release({cursor.count - 1});
    }
    if (index + clusters < problem.tiles()) NamedBarrier::arrive(kGroups * kGroupThreads, kTurnBarrier + (group ^ 1));
    cute::warpgroup_wait<0>();
    pin(sums);
    release({cursor.count - 1});
    cursor.count += problem.steps;  // the other group's
    epilogue.finish(tile, sums);
  }
  cute::tma_store_wait<0>();
}

template <class T, class Epilogue>
__global__ void __cluster_dims__(kCluster, 1, 1) __launch_bounds__((kGroups + 1) * kGroupThreads, 1)
    kernel(const __grid_constant__ Problem problem, const __grid_constant__ typename Epilogue::Arguments arguments) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared<Epilogue>*>(memory);
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);  // a shuffle tells the compiler that it is uniform
  if (threadIdx.x == 0) {
    cute::prefetch_tma_descriptor(&problem.a);
    cute::prefetch_tma_descriptor(&problem.weight);
    for (int stage = 0; stage < kStages; ++stage) {
      Barrier::init(&shared.full[stage], 1);
      Barrier::init(&shared.empty[stage], kCluster * kGroupWarps);
    }
    Epilogue::initialize(shared.epilogue);
    cutlass::arch::fence_barrier_init();
  }
  __syncwarp();
  cute::cluster_sync();
  if (warp >= kGroups * kGroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<24>();
    if (warp == kGroups * kGroupWarps && cute::elect_one_sync()) produce(problem, shared);
  } else {
    cutlass::arch::warpgroup_reg_alloc<240>();
    consume<T>(problem, shared, Epilogue(arguments, shared.epilogue, warp), warp / kGroupWarps);
  }
}

template <template <class> class Epilogue, class Arguments>
void launch(const kernels::FusedGemm& gemm, const Arguments& arguments, const Gpu& gpu) {
  const int split_a = kShareA ? kCluster : 1, split_b = kCluster / split_a;
  const Problem problem{matrix_map(gemm.a, gemm.rows, gemm.depth, kTileRows / split_a),
                        Epilogue<bf16>::kWeightMajor == Major::K
                            ? matrix_map(gemm.weight, gemm.columns, gemm.depth, kTileColumns / split_b)
                            : matrix_map(gemm.weight, gemm.depth, gemm.columns, kTileDepth / split_b),
                        int(ceil_div(gemm.rows, kClusterRows)), int(ceil_div(gemm.columns, kClusterColumns)),
                        int(ceil_div(gemm.depth, kTileDepth))};
  const int blocks = kCluster * std::min(problem.tiles(), gpu.multiprocessors / kCluster);
  dispatch_half(gemm.type, [&](auto tag) {
    using T = typename decltype(tag)::type;
    constexpr int kBytes = sizeof(Shared<Epilogue<T>>);
    static_assert(kBytes <= 227 * 1024);
    check(cudaFuncSetAttribute(kernel<T, Epilogue<T>>, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes), "a GEMM");
    kernel<T, Epilogue<T>><<<blocks, (kGroups + 1) * kGroupThreads, kBytes, gpu.stream>>>(problem, arguments);
  });
  check_launch("the Hopper GEMM");
}

}  // namespace engine::cuda::sm90::gemm

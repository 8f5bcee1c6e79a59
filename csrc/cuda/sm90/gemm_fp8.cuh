// What FP8 adds to the GEMM: scales on the sums, transposes on the side, and results in bytes.
#pragma once

#include "cuda/sm90/fp8_transpose.cuh"

namespace engine::sm90::gemm {

// Those of a thread's rows in a tile. Four lanes share their rows, and each holds those of one slab.
class RowScales {
 public:
  __device__ __forceinline__ void load(const kernels::Fp8Row* rows, int count, Corner tile) {
    const int row = first_of_thread(tile).row + threadIdx.x % 4 * kSlabRows;
    UNROLLED(half, 2) own_[half] = rows[min(row + 8 * half, count - 1)].scale;
  }
  __device__ __forceinline__ float2 of(int slab) const {
    return {__shfl_sync(kWholeWarp, own_[0], slab, 4), __shfl_sync(kWholeWarp, own_[1], slab, 4)};
  }
  // Exact, for a power of two.
  __device__ __forceinline__ float2 inverse_of(int slab) const {
    const float2 scales = of(slab);
    return {__fdividef(1, scales.x), __fdividef(1, scales.y)};
  }

 private:
  float own_[2];
};

// A piece of FP8 in shared memory. Its rows are half as long as a `Piece`'s, and so is their swizzle.
template <Fp8Format format>
class BytePiece {
 public:
  __device__ __forceinline__ void write(int pack, const float (&values)[kPack], float2 inverse_scales) {
    const int lane = threadIdx.x % 32, row = lane / 4;
    uint16_t* own = &pairs_[row][(pack ^ row / 2) * 8 + lane % 4];
    UNROLLED(i, kPack / 2) {
      const float factor = i % 2 ? inverse_scales.y : inverse_scales.x;
      own[i % 2 * 8 * kPairs + i / 2 * 4] = two_fp8<format>(values[2 * i] * factor, values[2 * i + 1] * factor);
    }
  }
  __device__ __forceinline__ void store(const CUtensorMap& map, Corner corner) {
    cute::SM90_TMA_STORE_2D::copy(&map, pairs_, corner.column / 2, corner.row);
  }

 private:
  static constexpr int kPairs = kBoxColumns / 2;
  uint16_t pairs_[kPieceRows][kPairs];
};

// For a result that is FP8 where the operands are.
template <class T>
__device__ __forceinline__ void write_result(Piece<T>& piece, int pack, const float (&values)[kPack], float2) {
  piece.write(pack, values);
}
template <Fp8Format format>
__device__ __forceinline__ void write_result(BytePiece<format>& piece, int pack, const float (&values)[kPack],
                                             float2 inverse_scales) {
  piece.write(pack, values, inverse_scales);
}
inline CUtensorMap result_map(const kernels::Matrix& matrix, const HopperGemm& gemm) {
  if (!gemm.is_fp8() || !matrix.data) return piece_map(matrix, gemm);
  return byte_map(matrix.data, gemm.rows, gemm.columns, matrix.stride, kPieceRows);
}

// An epilogue, after products of FP8. What it would start the sums from is added at their end: the tensor cores keep 14
// bits of an FP8 sum, and a large addend would push the products out of them.
template <class Inner>
struct Scaled {
  static constexpr int kSlabs = Inner::kSlabs;
  static constexpr bool kStartsSums = false;
  using Stage = typename Inner::Stage;

  struct Arguments {
    typename Inner::Arguments inner;
    TransposeJobs aside;
    const kernels::Fp8Row* rows;
    const kernels::Fp8Range* weight;
    int count;  // of the rows
  };

  // As many as have room beside four stages.
  static constexpr int kRoom = kSharedBytes - 4 * sizeof(Stage) - sizeof(typename Inner::Shared) - 64;
  static constexpr int kTransposers = std::min<int>(kRoom / sizeof(Transposer), kGroupWarps - 1);
  struct Shared {
    Transposer transposers[kTransposers];
    typename Inner::Shared inner;
    uint64_t arrived[kTransposers];

    __device__ void initialize() {
      inner.initialize();
      for (uint64_t& barrier : arrived) Barrier::init(&barrier, 1);
    }
  };

  const Arguments& arguments;
  Shared& shared;
  int warp;
  Inner inner{arguments.inner, shared.inner, warp};
  float weight_scale = arguments.weight->scale;
  RowScales row_scales;

  static __device__ __forceinline__ void work_aside(const Arguments& arguments, Shared& shared, int index) {
    if (index >= kTransposers) return;
    shared.transposers[index].work(arguments.aside, blockIdx.x * kTransposers + index, gridDim.x * kTransposers,
                                   &shared.arrived[index]);
  }

  __device__ __forceinline__ void start(Corner tile, Accumulators<kSlabs>& sums) {
    row_scales.load(arguments.rows, arguments.count, tile);
    if constexpr (!Inner::kStartsSums) inner.start(tile, sums);
  }

  __device__ __forceinline__ void finish(Corner tile, Accumulators<kSlabs>& sums) {
    Accumulators<kSlabs> addends = {};
    if constexpr (Inner::kStartsSums) inner.start(tile, addends);
    UNROLLED(slab, kSlabs) {
      const float2 of_rows = row_scales.of(slab);
      const float scales[] = {of_rows.x * weight_scale, of_rows.y * weight_scale};
      UNROLLED(i, kTileColumns / 2) sums[slab][i] = fmaf(sums[slab][i], scales[i / 2 % 2], addends[slab][i]);
    }
    inner.finish(tile, sums);
  }
};

constexpr int kMostPrefetchedBytes = 12 << 20;

template <class Epilogue, class Operands>
void launch(const HopperGemm& gemm, const Operands& operands, int columns,
            const typename Epilogue::Arguments& arguments, const Gpu& gpu) {
  if (gemm.tile_rows != Epilogue::kSlabs * kSlabRows) throw std::logic_error("this GEMM is not built for such a tile");
  const Schedule schedule = Schedule::of(gemm.rows, columns, gemm.words(), gemm.tile_rows);
  if constexpr (Epilogue::Stage::kFp8) {
    const auto& [rows, weight, aside] = gemm.fp8;
    launch<Scaled<Epilogue>>(operands, schedule, {arguments, TransposeJobs::of(aside), rows, weight, gemm.rows}, gpu);
  } else {
    // A short product would spend much of its time waiting for the weight to come from memory.
    const int64_t bytes = int64_t(columns) * gemm.depth * sizeof(uint16_t);
    const bool prefetches = bytes <= kMostPrefetchedBytes;
    launch<Epilogue>(operands, schedule, arguments, gpu,
                     {static_cast<const char*>(gemm.weight), prefetches ? int(bytes) : 0});
  }
}

template <class Epilogue>
void launch(const HopperGemm& gemm, const typename Epilogue::Arguments& arguments, const Gpu& gpu) {
  launch<Epilogue>(gemm, Operands::of(gemm, Epilogue::Stage::kMajor), gemm.columns, arguments, gpu);
}

template <class Tag>
using TypeOf = typename Tag::type;
template <int slabs>
using Slabs = std::integral_constant<int, slabs>;

// Calls `function(T, A, slabs)`, where A is the type of `a`: T, or `Fp8`. Beside the idle warps' work, few epilogues
// have registers enough for a tall tile.
template <class Fp8, int most_fp8_slabs = 2, class Function>
void dispatch_tile(const HopperGemm& gemm, Function&& function) {
  const bool tall = gemm.tile_rows == HopperGemm::kTallTile;
  dispatch_half(gemm.type, [&](auto tag) {
    if (!gemm.is_fp8()) return tall ? function(tag, tag, Slabs<3>{}) : function(tag, tag, Slabs<2>{});
    tall ? function(tag, Tag<Fp8>{}, Slabs<most_fp8_slabs>{}) : function(tag, Tag<Fp8>{}, Slabs<2>{});
  });
}

}  // namespace engine::sm90::gemm

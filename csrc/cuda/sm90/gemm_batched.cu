// Stacks of products. Of a symmetric result only one triangle's tiles are computed, and each is written twice.
#include "cuda/sm90/gemm_epilogue.cuh"
#include "kernels/hopper_batched_gemm.h"

namespace engine::sm90::gemm {

using kernels::HopperBatchedGemm;

struct TileOfStack : Corner {
  int matrix;
};

struct StackSchedule {
  Schedule whole;  // of one matrix
  bool triangle;
  int matrices, pairs, steps;

  static StackSchedule of(const HopperBatchedGemm& gemm, int tile_rows) {
    const Schedule whole = Schedule::of(gemm.rows, gemm.columns, gemm.depth, tile_rows);
    const int side = whole.row_tiles, pairs = gemm.symmetric ? side * side / 4 + (side + 3) / 4 : whole.tiles();
    return {whole, gemm.symmetric, gemm.count, pairs, whole.steps};
  }

  __host__ __device__ int tiles() const { return matrices * pairs; }
  __device__ TileOfStack tile(int index) const {
    return {triangle ? in_triangle(index % pairs) : whole.tile(index % pairs), index / pairs};
  }

  // A cluster takes two tiles of one row. Rows of the lower triangle with an odd count leave out their first tile, and
  // the mirror images of those, which all lie in row 0, come last.
  __device__ Corner in_triangle(int pair) const {
    const int rank = blockIdx.x % kCluster;
    int row = 1;
    for (; row < whole.row_tiles && pair >= (row + 1) / 2; ++row) pair -= (row + 1) / 2;
    if (row == whole.row_tiles) return {0, 2 * (2 * pair + rank) * kTileColumns};
    return {row * kTileColumns, ((row + 1) % 2 + 2 * pair + rank) * kTileColumns};
  }
};

__device__ __forceinline__ const Operands& operands_of(const Operands& operands, TileOfStack) { return operands; }

__device__ __forceinline__ void load_box(const CUtensorMap& map, TileOfStack tile, int2 place, void* into,
                                         uint64_t* full) {
  cute::SM90_TMA_LOAD_3D::copy(&map, full, kUsualEviction, into, place.x, place.y, tile.matrix);
}
__device__ __forceinline__ void multicast_box(const CUtensorMap& map, TileOfStack tile, int2 place, void* into,
                                              uint64_t* full) {
  cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&map, full, kWholeCluster, kUsualEviction, into, place.x, place.y,
                                         tile.matrix);
}

// A piece, transposed and without a swizzle.
struct MirroredPiece {
  cute::uint128_t chunks[kBoxColumns][kPieceRows / 8];

  __device__ __forceinline__ void write(int pack, const float (&values)[kPack]) {
    const Pack<bf16> rounded = narrow<bf16>(values);
    const auto* words = reinterpret_cast<const uint32_t*>(&rounded);
    const int lane = threadIdx.x % 32;
    cute::SM90_U16x8_STSM_T::copy(words[0], words[1], words[2], words[3],
                                  chunks[16 * pack + lane / 16 * 8 + lane % 8][lane / 8 % 2]);
  }
};

struct BatchedArguments {
  CUtensorMap output, mirrored;
  HopperBatchedGemm gemm;
};

// Only a square tile has a mirror image. A higher one loads less for each product.
constexpr int kSquareSlabs = kTileColumns / kSlabRows, kHighSlabs = 3;

template <Major major_of_a, Major major_of_b, int slabs = kSquareSlabs>
struct Batched {
  static constexpr int kSlabs = slabs;
  static constexpr bool kStartsSums = true;
  using Stage = gemm::Stage<bf16, kSlabs, major_of_b, major_of_a>;
  using Arguments = BatchedArguments;

  struct Shared {
    Piece<bf16> pieces[kWarps][kSlots];
    MirroredPiece mirrored[slabs == kSquareSlabs ? kWarps : 1][kSlots];

    __device__ void initialize() {}
  };

  const Arguments& arguments;
  Shared& shared;
  int warp;

  __device__ __forceinline__ void start(TileOfStack tile, Accumulators<kSlabs>& sums) const {
    const HopperBatchedGemm& gemm = arguments.gemm;
    const auto* addend = static_cast<const bf16*>(gemm.addend);
    addend += addend ? int64_t(tile.matrix) * gemm.rows * gemm.columns : 0;
    start_from_addend<bf16>(addend, gemm.rows, gemm.columns, tile, sums);
    UNROLLED(i, kSlabs * kTileColumns / 2) sums[i / (kTileColumns / 2)][i % (kTileColumns / 2)] *= gemm.addend_share;
  }

  __device__ __forceinline__ void finish(TileOfStack tile, const Accumulators<kSlabs>& sums) const {
    const bool mirrors = slabs == kSquareSlabs && arguments.gemm.symmetric && tile.row != tile.column;
    for_each_piece(sums, [&](int piece, const PieceSums& values) {
      Piece<bf16>& output = shared.pieces[warp][piece % kSlots];
      MirroredPiece& mirrored = shared.mirrored[slabs == kSquareSlabs ? warp : 0][piece % kSlots];
      await_stores<kSlots - 1>();
      UNROLLED(pack, kPiecePacks) {
        float scaled[kPack];
        UNROLLED(i, kPack) scaled[i] = values[pack][i] * arguments.gemm.scale;
        output.write(pack, scaled);
        if (mirrors) mirrored.write(pack, scaled);
      }
      const Corner corner = corner_of<kSlabs>(tile, piece, warp);
      start_stores([&] {
        cute::SM90_TMA_STORE_3D::copy(&arguments.output, &output, corner.column, corner.row, tile.matrix);
        if (!mirrors) return;
        cute::SM90_TMA_STORE_3D::copy(&arguments.mirrored, &mirrored, corner.row, corner.column, tile.matrix);
      });
    });
  }
};

}  // namespace engine::sm90::gemm

namespace engine::kernels {

void HopperBatchedGemm::on_cuda(const Gpu& gpu) const {
  using namespace sm90::gemm;
  using sm90::kBoxColumns;
  const auto map = [&](const void* data, uint64_t height, uint64_t width, uint32_t box_rows, uint32_t box_columns) {
    return sm90::tensor_map<3>(data, {width, height, uint64_t(count)}, {2 * width, 2 * height * width},
                               {box_columns, box_rows, 1});
  };
  const bool high = !symmetric && !a_is_transposed && !b_is_transposed && rows % (kHighSlabs * kSlabRows) == 0;
  const int tile_rows = (high ? kHighSlabs : kSquareSlabs) * kSlabRows;
  const Operands operands{a_is_transposed ? map(a, depth, rows, kTileDepth, kBoxColumns)
                                          : map(a, rows, depth, tile_rows / kCluster, kTileDepth),
                          b_is_transposed ? map(b, columns, depth, kTileColumns, kTileDepth)
                                          : map(b, depth, columns, kTileDepth, kBoxColumns)};
  const BatchedArguments arguments{map(output, rows, columns, kPieceRows, kBoxColumns),
                                   map(output, rows, columns, kBoxColumns, kPieceRows), *this};
  const StackSchedule schedule = StackSchedule::of(*this, tile_rows);
  if (high) return launch<Batched<Major::K, Major::MN, kHighSlabs>>(operands, schedule, arguments, gpu);
  if (a_is_transposed) return launch<Batched<Major::MN, Major::MN>>(operands, schedule, arguments, gpu);
  b_is_transposed ? launch<Batched<Major::K, Major::K>>(operands, schedule, arguments, gpu)
                  : launch<Batched<Major::K, Major::MN>>(operands, schedule, arguments, gpu);
}

}  // namespace engine::kernels

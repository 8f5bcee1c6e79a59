// An epilogue moves its tile between registers and memory in pieces: a warp's 16 rows of one strip of one slab. Each
// warp has buffers and copies of its own, so none waits for another.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>

#include "cuda/sm90/gemm.cuh"

namespace engine::cuda::sm90::gemm {

constexpr int kPieceRows = kSlabRows / kGroupWarps;
constexpr int kPieces = kStrips * kSlabs;      // of a warp, in a tile; strip by strip
constexpr int kPiecePacks = kBoxColumns / 16;  // a pack is a thread's share of 16 columns

// The accumulators that make up a pack of a piece.
__device__ __forceinline__ const float* sums_of(const Accumulators& sums, int piece, int pack) {
  return sums[piece % kSlabs] + (piece / kSlabs * kPiecePacks + pack) * kPack;
}

__device__ __forceinline__ Tile corner_of(Tile tile, int piece, int warp) {
  return {tile.row + piece % kSlabs * kSlabRows + warp % kGroupWarps * kPieceRows,
          tile.column + piece / kSlabs * kBoxColumns};
}

inline CUtensorMap piece_map(const void* data, const kernels::FusedGemm& gemm) {
  return matrix_map(data, gemm.rows, gemm.columns, kPieceRows);
}

// A piece in shared memory, swizzled as the copy engine has it. The whole warp makes each call.
class Piece {
 public:
  template <class T>
  __device__ __forceinline__ Pack<T> read(int pack) {
    Pack<T> values;
    auto* words = reinterpret_cast<uint32_t*>(&values);
    cute::SM75_U32x4_LDSM_N::copy(lane_row(pack), words[0], words[1], words[2], words[3]);
    return values;
  }

  template <class T>
  __device__ __forceinline__ void write(int pack, const Pack<T>& values) {
    const auto* words = reinterpret_cast<const uint32_t*>(&values);
    cute::SM90_U32x4_STSM_N::copy(words[0], words[1], words[2], words[3], lane_row(pack));
  }

  // One lane makes these two.
  __device__ __forceinline__ void store(const CUtensorMap& map, Tile corner) {
    cute::SM90_TMA_STORE_2D::copy(&map, chunks_, corner.column, corner.row);
  }
  __device__ __forceinline__ void load(const CUtensorMap& map, Tile corner, uint64_t* arrived) {
    Barrier::arrive_and_expect_tx(arrived, sizeof chunks_);
    cute::SM90_TMA_LOAD_2D::copy(&map, arrived, uint64_t(cute::TMA::CacheHintSm90::EVICT_FIRST), chunks_, corner.column,
                                 corner.row);
  }

 private:
  // The row of an 8 x 8 matrix whose address this lane gives to ldmatrix and stmatrix.
  __device__ __forceinline__ cute::uint128_t& lane_row(int pack) {
    const uint32_t lane = threadIdx.x % 32;
    return chunks_[(lane % 16 * 8 + (lane / 16 ^ lane % 8)) ^ 2 * pack];
  }

  cute::uint128_t chunks_[kPieceRows * kBoxRowBytes / 16];
};

// Waits until at most `pending` of the warp's batches of stores still read their buffers.
template <int pending>
__device__ __forceinline__ void await_stores() {
  cute::tma_store_wait<pending>();
  __syncwarp();
}

// Lets the copy engine see what the warp wrote, and has one lane start `copies` as a batch.
template <class Copies>
__device__ __forceinline__ void start_copies(Copies&& copies) {
  cute::tma_store_fence();
  __syncwarp();
  if (cute::elect_one_sync()) {
    copies();
    cute::tma_store_arrive();
  }
}

}  // namespace engine::cuda::sm90::gemm

// What the epilogues share. Each moves its tile between registers and memory in pieces: a warp's 16 rows of one strip
// of one slab. A warp has buffers and copies of its own, so none waits for another.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>

#include "cuda/sm90/gemm.cuh"

namespace engine::sm90::gemm {

constexpr int kPieceRows = kSlabRows / kGroupWarps;
constexpr int kPiecePacks = kBoxColumns / 16;  // a pack is a thread's share of 16 columns
using PieceSums = float[kPiecePacks][kPack];

// Pieces are numbered slab by slab down the first strip, and then down the second.
template <int slabs>
__device__ __forceinline__ Corner corner_of(Corner tile, int piece, int warp) {
  return {tile.row + piece % slabs * kSlabRows + warp % kGroupWarps * kPieceRows,
          tile.column + piece / slabs * kBoxColumns};
}

template <int slabs>
__device__ __forceinline__ void copy_piece(const Accumulators<slabs>& sums, int piece, PieceSums& into) {
  UNROLLED(i, kPiecePacks * kPack) {
    into[i / kPack][i % kPack] = sums[piece % slabs][piece / slabs * kPiecePacks * kPack + i];
    cute::warpgroup_fence_operand(into[i / kPack][i % kPack]);  // a branch to the copy, not a select of every piece
  }
}

// For a piece that is known only at run time, which cannot index registers.
template <int first, int slabs>
__device__ __forceinline__ void copy_any_piece(const Accumulators<slabs>& sums, int piece, PieceSums& into) {
  if constexpr (first < kStrips * slabs) {
    piece == first ? copy_piece(sums, first, into) : copy_any_piece<first + 1>(sums, piece, into);
  }
}

// Calls `body(piece, its sums)`, unrolled.
template <int slabs, class Body>
__device__ __forceinline__ void for_each_piece(const Accumulators<slabs>& sums, Body&& body) {
  UNROLLED(piece, kStrips * slabs) {
    PieceSums current;
    copy_piece(sums, piece, current);
    body(piece, current);
  }
}

// The same as a real loop, at the price of a move for each sum. Unrolled, a curve outgrows the instruction cache.
template <int slabs, class Body>
__device__ __forceinline__ void loop_over_pieces(const Accumulators<slabs>& sums, Body&& body) {
  PieceSums current;
  copy_piece(sums, 0, current);
#pragma unroll 1
  for (int piece = 0; piece < kStrips * slabs; ++piece) {
    body(piece, current);
    copy_any_piece<1>(sums, piece + 1, current);
  }
}

// Zeros unless `there`.
template <class T>
__device__ __forceinline__ float2 load_pair(const void* pairs, int index, bool there) {
  return widen<T>(there ? static_cast<const uint32_t*>(pairs)[index] : 0);
}

// Starts one strip of the sums from the values of `bias` from `column` on, and from zero past `end`.
template <class T, int slabs>
__device__ __forceinline__ void start_strip(const void* bias, int column, int end, int strip,
                                            Accumulators<slabs>& sums) {
  const int first = column + threadIdx.x % 4 * 2;
  UNROLLED(j, kBoxColumns / 8) {
    const float2 pair = load_pair<T>(static_cast<const Pair<T>*>(bias) + first / 2, 4 * j, first + 8 * j < end);
    UNROLLED(i, 4 * slabs) sums[i / 4][strip * kBoxColumns / 2 + 4 * j + i % 4] = i % 2 ? pair.y : pair.x;
  }
}

// Starts the sums from a bias, or from zero. Its load then waits while the other group has the tensor cores.
template <class T, int slabs>
__device__ __forceinline__ void start_from_bias(const void* bias, int columns, Corner tile, Accumulators<slabs>& sums) {
  UNROLLED(strip, kStrips) start_strip<T>(bias, tile.column + strip * kBoxColumns, bias ? columns : 0, strip, sums);
}

// The same from a contiguous matrix like the output. A branch around this would make ptxas serialise the products.
template <class T, int slabs>
__device__ __forceinline__ void start_from_addend(const void* addend, int rows, int columns, Corner tile,
                                                  Accumulators<slabs>& sums) {
  const Corner own = first_of_thread(tile);
  UNROLLED(i, 2 * slabs) {
    const int row = own.row + i / 2 * kSlabRows + i % 2 * 8;
    const int left = addend && row < rows ? columns - own.column : 0;
    const auto* pairs = static_cast<const Pair<T>*>(addend) + (int64_t(row) * columns + own.column) / 2;
    UNROLLED(j, kTileColumns / 8) {
      const float2 pair = load_pair<T>(pairs, 4 * j, 8 * j < left);
      UNROLLED(c, 2) sums[i / 2][4 * j + i % 2 * 2 + c] = c ? pair.y : pair.x;
    }
  }
}

inline CUtensorMap piece_map(const kernels::Matrix& matrix, const HopperGemm& gemm) {
  return matrix_map(matrix.data, gemm.rows, gemm.columns, matrix.stride, kPieceRows);
}

// A piece in shared memory, swizzled as the copy engine has it.
template <class T>
class Piece {
 public:
  // The whole warp makes these two calls.
  __device__ __forceinline__ Pack<T> read(int pack) {
    Pack<T> values;
    auto* words = reinterpret_cast<uint32_t*>(&values);
    cute::SM75_U32x4_LDSM_N::copy(lane_row(pack), words[0], words[1], words[2], words[3]);
    return values;
  }
  __device__ __forceinline__ void write(int pack, const float (&values)[kPack]) {
    const Pack<T> rounded = narrow<T>(values);
    const auto* words = reinterpret_cast<const uint32_t*>(&rounded);
    cute::SM90_U32x4_STSM_N::copy(words[0], words[1], words[2], words[3], lane_row(pack));
  }

  // Where the piece holds fp32 values: this thread's elements 2 i and 2 i + 1.
  __device__ __forceinline__ float2& fp32_pair(int i) {
    const int lane = threadIdx.x % 32, row = lane / 4;
    return reinterpret_cast<float2*>(chunks_)[(row + i % 2 * 8) * 16 + ((i / 2 * 4 + lane % 4) ^ 2 * row)];
  }

  // One lane makes these two.
  __device__ __forceinline__ void store(const CUtensorMap& map, Corner corner) {
    cute::SM90_TMA_STORE_2D::copy(&map, chunks_, corner.column, corner.row);
  }
  __device__ __forceinline__ void load(const CUtensorMap& map, Corner corner, uint64_t* arrived) {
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

// Lets the copy engine see what the warp wrote, and has one lane start `stores` as a batch.
template <class Stores>
__device__ __forceinline__ void start_stores(Stores&& stores) {
  cute::tma_store_fence();
  __syncwarp();
  if (cute::elect_one_sync()) {
    stores();
    cute::tma_store_arrive();
  }
}

constexpr int kSlots = 2;  // a warp fills one buffer while the other is being stored

// The shared memory of an epilogue that writes its sums as they are.
template <class T>
struct OutputPieces {
  Piece<T> pieces[kWarps][kSlots];

  __device__ void initialize() {}

  template <int slabs>
  __device__ __forceinline__ void write(const Accumulators<slabs>& sums, const CUtensorMap& map, Corner tile,
                                        int warp) {
    for_each_piece(sums, [&](int piece, const PieceSums& values) {
      write(values, piece % kSlots, map, corner_of<slabs>(tile, piece, warp), warp);
    });
  }

  // One piece. The slots must take turns.
  __device__ __forceinline__ void write(const PieceSums& values, int slot, const CUtensorMap& map, Corner corner,
                                        int warp) {
    Piece<T>& output = pieces[warp][slot];
    await_stores<kSlots - 1>();
    UNROLLED(pack, kPiecePacks) output.write(pack, values[pack]);
    start_stores([&] { output.store(map, corner); });
  }
};

}  // namespace engine::sm90::gemm

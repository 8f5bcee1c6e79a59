// Which tiles there are, and which cluster takes which. No result depends on that.
#pragma once

#include "cuda/sm90/gemm_mainloop.cuh"
#include "cuda/work_counter.cuh"

namespace engine::sm90::gemm {

// The order of one product's tiles.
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

// Where a cluster's first block gets the numbers of its tiles.
struct TileCounter {
  WorkCounter counter;  // none where each cluster has one tile at most
  int tiles;

  __device__ __forceinline__ int first() const { return counter ? next() : blockIdx.x / kCluster; }
  __device__ __forceinline__ int next() const { return counter ? counter.take(tiles, gridDim.x / kCluster) : tiles; }
};

// Those numbers, in the shared memory of each of its blocks. A slot needs no barrier to say that it is free: the first
// block announces a tile as it loads the one before, and loads run ahead of the products by less than the ring.
class TileQueue {
 public:
  static constexpr int kSlots = 16;

  __device__ __forceinline__ void initialize() {
    for (uint64_t& barrier : written_) Barrier::init(&barrier, 1);
  }

  // By one thread of the cluster.
  __device__ __forceinline__ void announce(uint32_t place, int index) {
    const uint32_t slot = place % kSlots;
    UNROLLED(block, kCluster) {
      Barrier::arrive_and_expect_tx(&written_[slot], sizeof(int), block, true);
      cute::store_shared_remote(index, cute::cast_smem_ptr_to_uint(&indices_[slot]),
                                cute::cast_smem_ptr_to_uint(&written_[slot]), block);
    }
  }

  __device__ __forceinline__ int await(uint32_t place) {
    Barrier::wait(&written_[place % kSlots], place / kSlots % 2);
    return indices_[place % kSlots];
  }

 private:
  uint64_t written_[kSlots];
  int indices_[kSlots];
};

}  // namespace engine::sm90::gemm

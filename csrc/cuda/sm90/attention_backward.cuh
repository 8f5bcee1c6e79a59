// A block takes up to 512 queries of one head through all the keys, 128 at a time. dQ then stays on the chip, which
// needs no atomics and no pass before or after, and repeats bit for bit. Its warps have four roles:
//
//   one warp      loads K and V, and streams Q and dO past them        (attention_backward_loads.cuh)
//   three warps   run an item ahead, and prepare each query's two statistics   (likewise)
//   two groups    own 64 keys each: they rebuild the probabilities, sum dK and dV in registers, and hand on dS
//                                                                        (attention_backward_keys.cuh)
//   one group     multiplies dS by K, and sums dQ in shared memory      (attention_backward_queries.cuh)
//
// A longer sequence has several runs of queries. They pass their dK and dV on through global memory, in order.
#pragma once

#include "cuda/sm90/attention_work.cuh"
#include "cuda/sm90/fragments.cuh"

namespace engine::sm90::backward {

constexpr int kKeyGroups = 2, kKeysAtOnce = kKeyGroups * kSide;
constexpr int kQueryTiles = 8, kRunLength = kQueryTiles * kSide;
constexpr int kItemStages = 2, kQueryStages = 3, kScoreStages = 2;
constexpr int kWarps = 16;

// The fp32 dK and dV that one warp hands to the next run.
struct Relay {
  float4 values[16][32];
};

struct Parameters {
  TileSource qkv, output, d_output;
  kernels::AttentionBackward args;
  Work work;
  float* bias_partials;
  Relay* relays;      // [heads, relays_per_head]
  int* relay_counts;  // likewise: how many runs have added to each
  int relays_per_head;
};

struct Statistics {
  alignas(8) float log_sum_exp[kRunLength];  // to base 2; +infinity past the end, which zeroes the probabilities
  alignas(8) float row_dot[kRunLength];      // dO . O, without dropout's scale
};

// One warp's part of a tile of dQ, at three bytes a value: fp32 would leave no room to load ahead.
struct StoredSums {
  float4 chunks[6][32];
};

struct Shared {
  Tile k[kKeyGroups], v[kKeyGroups];
  Tile q[kQueryStages], d_output[kQueryStages];
  Tile d_scores[kScoreStages][kKeyGroups];  // [keys, queries]
  StoredSums d_q[kQueryTiles][4];
  Statistics statistics[kItemStages];
  float2 d_v_sums[kItemStages][4 * kKeyGroups][32];
  Item item[kItemStages];
  Ring<kItemStages> items;
  Ring<1> keys;
  Ring<kQueryStages> queries;
  Ring<kScoreStages> scores;
  Barrier statistics_ready[kItemStages][kQueryTiles];
};

__device__ __forceinline__ int query_tiles(const Item& item) {
  return min(kQueryTiles, (item.length - item.first_query + kSide - 1) / kSide);
}
__device__ __forceinline__ int keys_seen(const Parameters& p, const Item& item) {
  return p.args.problem.causal ? min(item.length, item.first_query + kRunLength) : item.length;
}

// This head's columns of d_qkv, in the row of the sequence's token `row`. `part` is 0, 1 or 2 for Q, K or V.
template <class T>
__device__ __forceinline__ T* gradient_row(const Parameters& p, const Item& item, int row, int part) {
  return static_cast<T*>(p.args.d_qkv) + (3 * int64_t(item.first_token + row) + part) * p.args.problem.hidden() +
         item.head * kSide;
}
__device__ __forceinline__ float* bias_partials(const Parameters& p, const Item& item, int part) {
  return p.bias_partials + (3 * int64_t(p.work.number_of(item)) + part) * p.args.problem.hidden() + item.head * kSide;
}

}  // namespace engine::sm90::backward

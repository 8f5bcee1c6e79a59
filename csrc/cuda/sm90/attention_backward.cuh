// A block takes up to 512 queries of one head through the keys that they see, 128 at a time. dQ then stays on the chip,
// which needs no atomics and no pass before or after, and repeats bit for bit. Its warpgroups have three roles:
//
//   one feeds the others: it loads K and V, streams Q and dO past them, draws the dropout masks, and prepares each
//     query's two statistics (attention_backward_feed.cuh);
//   two own 64 keys each: they rebuild the probabilities, sum dK and dV in registers, and hand on dS
//     (attention_backward_keys.cuh);
//   one multiplies dS by K, and sums dQ in shared memory (attention_backward_queries.cuh).
//
// The key owners set the pace, by the latency of their instructions, so all that can be done elsewhere is.
// Heads above 64 leave room for half as many queries, and for one key owner.
// A longer sequence has several runs of queries. Those that see the same keys pass their dK and dV on through global
// memory, from the last run to the first: under a window, a run begins with the keys that the run before it ends with.
#pragma once

#include "cuda/sm90/attention_gradients.cuh"

namespace engine::sm90::backward {

constexpr int kItemStages = 4, kScoreStages = 2, kStatisticsWarps = 2;

// The sizes that follow from the number of strips of 64 columns that a head has.
template <int strips>
struct Sizes {
  static constexpr int kKeyGroups = 2 / strips, kKeysAtOnce = kKeyGroups * kSide;
  static constexpr int kQueryTiles = 8 / strips, kRunLength = kQueryTiles * kSide;
  static constexpr int kQueryStages = strips == 1 ? 3 : 2, kThreads = 128 * (2 + kKeyGroups);

  static __device__ int query_tiles(const Item& item) {
    return min(kQueryTiles, (item.length - item.first_row + kSide - 1) / kSide);
  }
  static __device__ Range keys_seen(const Band& band, const Item& item) {
    return band.keys_of(item.first_row, kRunLength, item.length).aligned(kSide);
  }
  // The item's tiles of queries that see any of `count` keys from `key` on. Both ends only grow with `key`.
  static __device__ Range tiles_seeing(const Band& band, const Item& item, int key, int count = kKeysAtOnce) {
    const Range queries = band.queries_of(key, count, item.length);
    const int end = key < item.length ? min(kQueryTiles, (queries.end - item.first_row + kSide - 1) >> 6) : 0;
    return {max(0, (queries.begin - item.first_row) >> 6), end};
  }
};

// The fp32 dK and dV that one warp hands to the next run, for one strip.
struct Relay {
  float4 values[16][32];
};

struct Parameters : GradientParameters {
  TileSource output;
  float* bias_partials;
  Relay* relays;      // [heads, relays_per_head, strips]
  int* relay_counts;  // likewise: how many runs have added to each
  int relays_per_head;
};

// One warp's part of a tile of dQ, at three bytes a value: fp32 would leave no room to load ahead.
struct StoredSums {
  float4 chunks[6][32];
};

// What stays on the chip for each tile of the run's queries. O is needed only before the first sums are stored.
template <int strips>
union QueryMemory {
  Tile output[strips];
  StoredSums d_q[strips][4];
};

template <int strips, class S = Sizes<strips>>
struct Shared {
  Tile k[S::kKeyGroups][strips], v[S::kKeyGroups][strips];
  Tile q[S::kQueryStages][strips], d_output[S::kQueryStages][strips];
  Tile d_scores[kScoreStages][S::kKeyGroups];  // [keys, queries]
  QueryMemory<strips> resident[S::kQueryTiles];
  Statistics statistics[S::kQueryTiles];
  float arriving_log_sum_exp[kSide];
  float2 d_v_sums[kItemStages][strips][4 * S::kKeyGroups][32];
  KeyRowsMask::Drawn masks[S::kQueryStages][4 * S::kKeyGroups];
  Item item[kItemStages];
  Ring<kItemStages> items;
  Ring<1> keys;
  Ring<S::kQueryStages> queries;
  Ring<kScoreStages> scores;
  Ring<S::kQueryTiles> residents;  // full when the statistics are ready
};

__device__ __forceinline__ void write_bias_partial(const Parameters& p, const Item& item, int part, int column,
                                                   float sum) {
  const kernels::AttentionProblem& problem = p.args.problem;
  const int64_t first =
      (3 * int64_t(p.work.number_of(item)) + part) * problem.q_width() + item.head * problem.head_size;
  if (column < problem.head_size) p.bias_partials[first + column] = sum;
}

}  // namespace engine::sm90::backward

// The backward of full attention over long sequences. A block takes a run of keys of one head through all the queries,
// so dK and dV stay in registers. It is dQ that the blocks sum in global memory, where the copy engine adds it in the
// background: from the last run of keys to the first, so that it repeats bit for bit.
//
// One warp loads. Two or three warpgroups own 64 keys each, and take turns at multiplying all their dS by K. Each has a
// warp that sends those products off. A pass before makes the statistics, and a pass after rounds dQ.
#pragma once

#include "cuda/sm90/attention_gradients.cuh"

namespace engine::sm90::long_backward {

constexpr int kItemStages = 2, kQueryStages = 3, kScoreStages = 2;

template <int strips>
struct Sizes {
  static constexpr int kOwners = strips == 1 ? 3 : 2, kRunLength = kOwners * kSide, kThreads = 128 * (1 + kOwners);
  // Strip s of a tile's dQ is number `strips` tile + s, and the owners take the numbers in turn.
  static constexpr int kTilesApart = kOwners / strips;
};

// A strip of a tile of dQ, as the registers of a warpgroup hold it.
struct Sums {
  float4 chunks[4][8][32];

  __device__ __forceinline__ void store(const Accumulator& from, int warp) {
    UNROLLED(i, 8)
      chunks[warp][i][lane()] = {from.at[4 * i], from.at[4 * i + 1], from.at[4 * i + 2], from.at[4 * i + 3]};
  }
  __device__ __forceinline__ void load(Accumulator& into, int warp) const {
    UNROLLED(i, 8) {
      const float4 chunk = chunks[warp][i][lane()];
      into.at[4 * i] = chunk.x, into.at[4 * i + 1] = chunk.y, into.at[4 * i + 2] = chunk.z,
                  into.at[4 * i + 3] = chunk.w;
    }
  }
};

struct Parameters : GradientParameters {
  int tiles_per_head;
  Statistics* statistics;  // [heads, tiles_per_head]
  Sums* d_q;               // [heads, tiles_per_head, strips]
  int* counts;             // likewise: how many runs have added to each

  // Where the first tile of the item's sequence is in those.
  __device__ int64_t first_tile(const Item& item) const {
    return int64_t(item.head) * tiles_per_head + item.first_token / kSide + item.sequence;
  }
};

template <int strips, class S = Sizes<strips>>
struct Shared {
  Tile k[S::kOwners][strips], v[S::kOwners][strips];
  Tile q[kQueryStages][strips], d_output[kQueryStages][strips];
  Tile d_scores[kScoreStages][S::kOwners];  // [keys, queries]
  Sums d_q[S::kOwners];
  Statistics statistics[kQueryStages];
  KeyRowsMask::Drawn masks[4 * S::kOwners];
  Item item[kItemStages];
  Ring<kItemStages> items;
  Ring<1> keys;
  Ring<kQueryStages> queries;
  Ring<kScoreStages> scores;
  Ring<1> sums[S::kOwners];
};

__device__ __forceinline__ int tiles_in(const Item& item) { return (item.length + kSide - 1) / kSide; }

template <int strips>
__device__ __forceinline__ void load(const Parameters& p, Shared<strips>& shared) {
  const kernels::AttentionProblem& problem = p.args.problem;
  Turn<1> keys;
  Turn<kQueryStages> queries;
  for (Turn<kItemStages> items;; ++items, ++keys) {
    shared.items.wait_empty(items);
    const Item item = uniform(p.work.next(0));
    if (lane() == 0) shared.item[items.slot()] = item;
    shared.items.full(items).arrive();
    if (item.length == 0) return;
    shared.keys.wait_empty(keys);
    shared.keys.full(keys).arrive_expecting(sizeof shared.k + sizeof shared.v);
    for (int owner = 0; owner < Sizes<strips>::kOwners; ++owner) {
      const int key = item.first_row + owner * kSide;
      p.qkv.load(shared.k[owner], item.span(), key, problem.key_head(item.head), shared.keys.full(keys));
      p.qkv.load(shared.v[owner], item.span(), key, problem.value_head(item.head), shared.keys.full(keys));
    }
#pragma unroll 1
    for (int tile = 0; tile < tiles_in(item); ++tile, ++queries) {
      shared.queries.wait_empty(queries);
      Barrier& full = shared.queries.full(queries);
      full.arrive_expecting(2 * strips * sizeof(Tile) + sizeof(Statistics));
      p.qkv.load(shared.q[queries.slot()], item.span(), tile * kSide, item.head, full);
      p.d_output.load(shared.d_output[queries.slot()], item.span(), tile * kSide, item.head, full);
      copy_in(shared.statistics[queries.slot()], p.statistics[p.first_tile(item) + tile], full);
    }
  }
}

// Adds `from` to `into`, or overwrites it, and returns once `from` has been read.
__device__ __forceinline__ void start_sending(Sums& into, const Sums& from, bool adds) {
  publish_shared();
  asm volatile("fence.proxy.async.global;" ::: "memory");
  if (adds) {
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(&into),
                 "r"(shared_address(&from)), "n"(sizeof(Sums))
                 : "memory");
  } else {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(&into), "r"(shared_address(&from)),
                 "n"(sizeof(Sums))
                 : "memory");
  }
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}
__device__ __forceinline__ void finish_sending() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

template <int strips>
__device__ __forceinline__ void send(const Parameters& p, Shared<strips>& shared, int owner) {
  using S = Sizes<strips>;
  Turn<1> sums;
  for (Turn<kItemStages> items;; ++items) {
    shared.items.wait_full(items);
    const Item item = uniform(shared.item[items.slot()]);
    if (item.length == 0) return;
    // Those runs were taken before this one, by blocks that are running, so the wait for them ends.
    const int earlier = (item.length - 1 - item.first_row) / S::kRunLength, end = tiles_in(item) * strips;
    const int64_t first = p.first_tile(item) * strips;
    uint32_t ready = 0;  // a bit for each of the next 32 turns, so that a run well behind seldom has to look
#pragma unroll 1
    for (int number = owner; number < end; number += S::kOwners, ready >>= 1, ++sums) {
      while (ready % 2 == 0) {
        const int ahead = min(number + lane() * S::kOwners, end - 1);
        ready = __ballot_sync(cuda::kWholeWarp, read_count(p.counts + first + ahead) >= earlier);
      }
      shared.sums[owner].wait_full(sums);
      __syncwarp();
      if (lane() == 0) start_sending(p.d_q[first + number], shared.d_q[owner], earlier > 0);
      __syncwarp();
      shared.sums[owner].release(sums);
      if (lane() == 0) finish_sending(), raise_count(p.counts + first + number);
      __syncwarp();
    }
    shared.items.release(items);
  }
}

}  // namespace engine::sm90::long_backward

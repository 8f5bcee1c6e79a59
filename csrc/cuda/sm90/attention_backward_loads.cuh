// The warps of the backward that feed the others.
#pragma once

#include "cuda/sm90/attention_backward.cuh"

namespace engine::sm90::backward {

__device__ __forceinline__ void load_tiles(const Parameters& p, Shared& shared) {
  const int hidden = p.args.problem.heads * kSide;
  Turn<1> keys;
  Turn<kQueryStages> queries;
  for (Turn<kItemStages> turn;; ++turn) {
    shared.items.wait_full(turn);
    const Item item = shared.item[turn.slot];
    if (item.length == 0) return;
    shared.items.release(turn);
    const int column = item.head * kSide;
    for (int key = 0; key < keys_seen(p, item); key += kKeysAtOnce, ++keys) {
      shared.keys.wait_empty(keys);
      const int groups = key + kSide < item.length ? 2 : 1;
      shared.keys.full(keys).arrive_expecting(groups * 2 * sizeof(Tile));
      for (int group = 0; group < groups; ++group) {
        const int token = item.first_token + key + group * kSide;
        p.qkv.load(shared.k[group], token, hidden + column, shared.keys.full(keys));
        p.qkv.load(shared.v[group], token, 2 * hidden + column, shared.keys.full(keys));
      }
      for (int tile = 0; tile < query_tiles(item); ++tile, ++queries) {
        const int token = item.first_token + item.first_query + tile * kSide;
        shared.queries.wait_empty(queries);
        shared.queries.full(queries).arrive_expecting(2 * sizeof(Tile));
        p.qkv.load(shared.q[queries.slot], token, column, shared.queries.full(queries));
        p.d_output.load(shared.d_output[queries.slot], token, column, shared.queries.full(queries));
      }
    }
  }
}

constexpr int kStatisticsWarps = 3, kStatisticsRows = 8;  // a warp takes this many queries a step, four lanes to each

template <class T>
__device__ __forceinline__ void store_statistics(const Parameters& p, const Item& item, int row, Statistics& into) {
  const kernels::AttentionProblem& problem = p.args.problem;
  const int token = item.first_token + item.first_query + row;
  float dot = 0, log_sum_exp = INFINITY;
  if (item.first_query + row < item.length) {
    const int64_t first = (int64_t(token) * problem.heads + item.head) * (kSide / cuda::kPack) + lane() % 4;
    log_sum_exp = p.args.log_sum_exp[int64_t(item.head) * problem.sequences.tokens + token];
    UNROLLED(half, 2) {
      const auto output = static_cast<const cuda::Pack<T>*>(p.args.output)[first + 4 * half];
      const auto d_output = static_cast<const cuda::Pack<T>*>(p.args.d_output)[first + 4 * half];
      UNROLLED(i, cuda::kPack) dot = fmaf(float(output.at[i]), float(d_output.at[i]), dot);
    }
  }
  dot = cuda::warp_sum<4>(dot);
  if (lane() % 4 == 0)
    into.log_sum_exp[row] = log_sum_exp * kLog2e, into.row_dot[row] = __fdividef(dot, problem.dropout.scale);
}

// The first of these warps also draws the block's items.
template <class T>
__device__ __forceinline__ void prepare_items(const Parameters& p, Shared& shared, int warp) {
  int index = blockIdx.x;
  for (Turn<kItemStages> turn;; ++turn, index += gridDim.x) {
    if (warp == 0) {
      shared.items.wait_empty(turn);
      const Item drawn = p.work.next(index);
      if (lane() == 0) shared.item[turn.slot] = drawn;
      shared.items.full(turn).arrive();
      // Three warps cannot keep enough loads in flight to read from DRAM in time.
      for (int tile = 0; lane() == 0 && tile < query_tiles(drawn); ++tile) {
        p.output.prefetch(drawn.first_token + drawn.first_query + tile * kSide, drawn.head * kSide);
        p.d_output.prefetch(drawn.first_token + drawn.first_query + tile * kSide, drawn.head * kSide);
      }
    }
    shared.items.wait_full(turn);
    const Item item = shared.item[turn.slot];
    if (item.length == 0) return;
    for (int row = warp * kStatisticsRows; row < query_tiles(item) * kSide; row += kStatisticsWarps * kStatisticsRows) {
      store_statistics<T>(p, item, row + lane() / 4, shared.statistics[turn.slot]);
      shared.statistics_ready[turn.slot][row / kSide].arrive();
    }
    shared.items.release(turn);
  }
}

}  // namespace engine::sm90::backward

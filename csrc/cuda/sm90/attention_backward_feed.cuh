// The warpgroup of the backward that feeds the others. All four warps draw masks; the last also loads, and the first
// two also prepare the statistics.
#pragma once

#include "cuda/sm90/attention_backward.cuh"

namespace engine::sm90::backward {

template <class T, bool drops, int strips>
class Feeder {
  using S = Sizes<strips>;

 public:
  __device__ Feeder(const Parameters& p, Shared<strips>& shared, int warp)
      : p_(p), problem_(p.args.problem), shared_(shared), warp_(warp), seed_(drops ? *problem_.dropout.key : 0) {}

  __device__ __forceinline__ void run() {
    const bool loads = warp_ == 3;
    for (;; ++items_) {
      if (loads) draw_item();
      shared_.items.wait_full(items_);
      const Item& item = shared_.item[items_.slot()];
      if (item.length == 0) return;
      int met = 0;  // tiles of queries
      for (int key = S::keys_seen(problem_.band, item).begin; key < S::keys_seen(problem_.band, item).end;
           key += S::kKeysAtOnce) {
        if (loads) load_keys(item, key);
        const Range tiles = S::tiles_seeing(problem_.band, item, key);
        for (int tile = tiles.begin; tile < tiles.end; ++tile, ++queries_) {
          const int query = item.first_row + tile * kSide;
          const bool first_visit = tile == met, prepares = first_visit && warp_ < kStatisticsWarps;
          shared_.queries.wait_empty(queries_);
          if (loads) load_queries(item, query, first_visit);
          if (prepares) request_log_sum_exp(item, query);
          if constexpr (drops) draw_masks(item, query, key, first_visit);
          shared_.queries.full(queries_).arrive();
          if (prepares) prepare_statistics();
          if (first_visit) ++residents_, ++met;
        }
      }
      shared_.items.release(items_);
    }
  }

 private:
  __device__ __forceinline__ void draw_item() {
    shared_.items.wait_empty(items_);
    const Item item = p_.work.next(gridDim.x);
    if (lane() == 0) shared_.item[items_.slot()] = item;
    shared_.items.full(items_).arrive();
  }

  __device__ __forceinline__ void load_keys(const Item& item, int key) {
    shared_.keys.wait_empty(keys_);
    Barrier& full = shared_.keys.full(keys_);
    const int groups = key + kSide < item.length ? S::kKeyGroups : 1, key_head = problem_.key_head(item.head);
    full.arrive_expecting(groups * 2 * strips * sizeof(Tile));
    for (int group = 0; group < groups; ++group) {
      p_.qkv.load(shared_.k[group], item.span(), key + group * kSide, key_head, full);
      p_.qkv.load(shared_.v[group], item.span(), key + group * kSide, key_head + problem_.kv_heads, full);
    }
    ++keys_;
  }

  __device__ __forceinline__ void load_queries(const Item& item, int query, bool with_output) {
    Barrier& full = shared_.queries.full(queries_);
    full.arrive_expecting((2 + with_output) * strips * sizeof(Tile));
    p_.qkv.load(shared_.q[queries_.slot()], item.span(), query, item.head, full);
    p_.d_output.load(shared_.d_output[queries_.slot()], item.span(), query, item.head, full);
    if (!with_output) return;
    shared_.residents.wait_empty(residents_);
    publish_shared();  // the sums that were in this place
    p_.output.load(shared_.resident[residents_.slot()].output, item.span(), query, item.head, full);
  }

  // Mask n is for the 16 keys of warp n among the key owners. The warps that have statistics to prepare leave their
  // second to the others, or the owners would wait for them.
  __device__ __forceinline__ void draw_masks(const Item& item, int query, int key, bool first_visit) {
    const int count = S::kKeyGroups == 1 ? 1 : !first_visit ? 2 : warp_ < kStatisticsWarps ? 1 : 3;
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      const int n = i == 0 ? warp_ : i == 1 ? 4 + warp_ : 2 + warp_;
      shared_.masks[queries_.slot()][n].draw(problem_.dropout, seed_, item, query, key + 16 * n);
    }
  }

  // It arrives while the masks are drawn, and takes no register meanwhile.
  __device__ __forceinline__ void request_log_sum_exp(const Item& item, int first_query) {
    const int row = 32 * warp_ + lane(), query = first_query + row;
    float* into = &shared_.arriving_log_sum_exp[row];
    const float* from = p_.args.log_sum_exp + int64_t(item.head) * problem_.sequences.tokens + item.first_token + query;
    if (query >= item.length) *into = INFINITY;
    if (query < item.length)
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(into)), "l"(from) : "memory");
  }

  __device__ __forceinline__ void prepare_statistics() {
    const int lane = lane_anew();
    shared_.queries.wait_full(queries_);
    Statistics& statistics = shared_.statistics[residents_.slot()];
#pragma unroll 1
    for (int group = 2 * warp_; group < 2 * warp_ + 2; ++group) {
      const float2 dots =
          matching_dots<T>(shared_.resident[residents_.slot()].output, shared_.d_output[queries_.slot()], group);
      const int query = 16 * group + lane / 4;
      if (lane / 8 == lane % 4) {
        statistics.row_dot[query] = __fdividef(dots.x, problem_.dropout.scale);
        statistics.row_dot[query + 8] = __fdividef(dots.y, problem_.dropout.scale);
      }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    statistics.log_sum_exp[32 * warp_ + lane] = shared_.arriving_log_sum_exp[32 * warp_ + lane] * kLog2e;
    shared_.residents.full(residents_).arrive();
  }

  const Parameters& p_;
  const kernels::AttentionProblem& problem_;
  Shared<strips>& shared_;
  const int warp_;
  const uint64_t seed_;
  Turn<kItemStages> items_;
  Turn<1> keys_;
  Turn<S::kQueryStages> queries_;
  Turn<S::kQueryTiles> residents_;
};

}  // namespace engine::sm90::backward

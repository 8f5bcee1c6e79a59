// The warpgroups of the backward that own keys.
#pragma once

#include "cuda/sm90/attention_backward.cuh"

namespace engine::sm90::backward {

// Adds what the runs after this one found for the warp's keys. False if a run before it is to finish them.
template <int strips>
__device__ __forceinline__ bool relay(const Parameters& p, const Item& item, int key, int strip, Accumulator& d_k,
                                      Accumulator& d_v) {
  using S = Sizes<strips>;
  if (item.length <= S::kRunLength || key >= item.length) return true;
  const Range queries = p.args.problem.band.queries_of(key / kSide * kSide, kSide, item.length);
  const int earlier = (queries.end - 1 - item.first_row) / S::kRunLength;
  const int64_t index =
      (int64_t(item.head) * p.relays_per_head + item.first_token / 16 + item.sequence + key / 16) * strips + strip;
  const auto values = [&](int i) { return i < 8 ? d_k.at + 4 * i : d_v.at + 4 * (i - 8); };
  if (earlier) {
    // Those runs were drawn before this one, by blocks that are running, so this wait ends.
    while (__any_sync(cuda::kWholeWarp, read_count(p.relay_counts + index) < earlier)) {
    }
    UNROLLED(i, 16) {
      const float4 sum = __ldcg(&p.relays[index].values[i][lane()]);
      values(i)[0] += sum.x, values(i)[1] += sum.y, values(i)[2] += sum.z, values(i)[3] += sum.w;
    }
  }
  if (queries.begin >= item.first_row) return true;
  UNROLLED(i, 16)
    __stcg(&p.relays[index].values[i][lane()], make_float4(values(i)[0], values(i)[1], values(i)[2], values(i)[3]));
  __syncwarp();
  if (lane() == 0) raise_count(p.relay_counts + index);
  return false;
}

template <class T, bool drops, int strips, bool rounds>
class KeyOwner {
  using S = Sizes<strips>;

 public:
  __device__ KeyOwner(const Parameters& p, Shared<strips>& shared, int group, int warp)
      : p_(p), problem_(p.args.problem), shared_(shared), group_(group), warp_(warp) {}

  __device__ __forceinline__ void run() {
    for (;; ++items_) {
      shared_.items.wait_full(items_);
      const Item item = uniform(shared_.item[items_.slot()]);
      if (item.length == 0) return;
      UNROLLED(s, strips) d_v_sums(s) = {};
      prepared_ = 0;
      const Range seen = S::keys_seen(problem_.band, item);
      for (int first = seen.begin; first < seen.end; first += S::kKeysAtOnce, ++keys_) {
        const Range all = S::tiles_seeing(problem_.band, item, first);
        const Range own = S::tiles_seeing(problem_.band, item, first + group_ * kSide, kSide);
        shared_.keys.wait_full(keys_);
        if (own.size() > 0) {
          take_keys(item, first + group_ * kSide + 16 * warp_, own, all);
        } else {
          shared_.keys.release(keys_);
          stand_by(all.size());
        }
      }
      residents_ = residents_ + S::query_tiles(item);
      if (p_.bias_partials) write_bias_partials(item);
      shared_.items.release(items_);
    }
  }

 private:
  __device__ float2& d_v_sums(int strip) { return shared_.d_v_sums[items_.slot()][strip][4 * group_ + warp_][lane()]; }

  // Lets tiles of queries pass that see only the other group's keys.
  __device__ __forceinline__ void stand_by(int tiles) {
#pragma unroll 1
    for (; tiles > 0; --tiles, ++queries_, ++scores_) {
      shared_.queries.wait_full(queries_);
      shared_.queries.release(queries_);
      shared_.scores.wait_empty(scores_);
      shared_.scores.full(scores_).arrive();
    }
  }

  // `key` is the warp's first. Of `all` the tiles of queries that pass by, those of `own` see the group's keys.
  __device__ __forceinline__ void take_keys(const Item& item, int key, Range own, Range all) {
    // K and V move to registers where there is room, which lets the next ones load meanwhile.
    auto &&k = held<strips == 1>(shared_.k[group_], warp_), &&v = held<strips == 1>(shared_.v[group_], warp_);
    if constexpr (strips == 1) shared_.keys.release(keys_);
    const KeyBias bias(problem_, item, key);
    Strips<strips> d_k, d_v;
    Accumulator scores, d_weights;
    d_k.clear(), d_v.clear();
    const auto start_scores = [&](Turn<S::kQueryStages> turn) {
      row_dots<T>(scores, k, shared_.q[turn.slot()]);
      commit_products();
    };
    // While the scores become probabilities, the tensor cores find the gradient of the weights.
    const auto find_probabilities = [&](int tile) {
      begin_products();
      row_dots<T>(d_weights, v, shared_.d_output[queries_.slot()]);
      commit_products();
      if (tile >= prepared_) shared_.residents.wait_full(residents_ + tile), prepared_ = tile + 1;
      wait_products<1>(scores);
      bias.add_to(scores);
      if (!problem_.band.is_full())
        hide_outside(problem_.band.transposed(), item.first_row + tile * kSide - key, scores);
      exponentiate(scores, problem_.scale, statistics_of(tile).log_sum_exp.own());
      wait_products(d_weights);
    };

    stand_by(own.begin - all.begin);
    shared_.queries.wait_full(queries_);
    if constexpr (strips == 1) k.strip[0].pin(), v.strip[0].pin();
    begin_products();
    start_scores(queries_);
    find_probabilities(own.begin);
    for (int tile = own.begin;;) {
      differentiate_softmax<drops>(scores, d_weights, statistics_of(tile).row_dot.own(),
                                   shared_.masks[queries_.slot()][4 * group_ + warp_]);
      Operand weights = rounded<T>(scores), d_scores = rounded<T>(d_weights);
      weights.pin(), d_scores.pin(), d_k.pin(), d_v.pin();
      const Turn<S::kQueryStages> used = queries_;
      ++queries_;
      const auto start_gradients = [&] {
        begin_products();
        add_product<T>(d_v, weights, shared_.d_output[used.slot()]);
        add_product<T>(d_k, d_scores, shared_.q[used.slot()]);
        commit_products();
      };
      if (++tile == own.end) {
        if constexpr (strips > 1) shared_.keys.release(keys_);
        start_gradients();
        hand_on(d_scores);
        wait_products(d_k, d_v);
        shared_.queries.release(used);
        break;
      }
      start_gradients();
      shared_.queries.wait_full(queries_);
      begin_products();
      start_scores(queries_);
      hand_on(d_scores);
      wait_products<1>(d_k, d_v);
      shared_.queries.release(used);
      find_probabilities(tile);
    }
    stand_by(all.end - own.end);
    bool finishes = true;
    UNROLLED(s, strips) finishes = relay<strips>(p_, item, key, s, d_k.strip[s], d_v.strip[s]);
    if (finishes) write_gradients(item, key, d_k, d_v, own.end < all.end);
  }

  __device__ const Statistics& statistics_of(int tile) const { return shared_.statistics[(residents_ + tile).slot()]; }

  __device__ __forceinline__ void hand_on(const Operand& d_scores) {
    shared_.scores.wait_empty(scores_);
    store_operand(d_scores, shared_.d_scores[scores_.slot()][group_], warp_);
    shared_.scores.full(scores_).arrive();
    ++scores_;
  }

  __device__ __forceinline__ void write_gradients(const Item& item, int key, Strips<strips>& d_k, Strips<strips>& d_v,
                                                  bool stood_by) {
    const OwnRows own_rows(rounds ? p_.args.rounded : kernels::Fp8Estimate{}, item, key);
    if (p_.bias_partials) {
      UNROLLED(s, strips) {
        const float2 sums = column_sums(d_v.strip[s]);
        d_v_sums(s).x += sums.x * problem_.dropout.scale, d_v_sums(s).y += sums.y * problem_.dropout.scale;
      }
    }
    // For staging, the place of a dS that was not needed, or else that of the next.
    if (!stood_by) shared_.scores.wait_empty(scores_);
    Tile& staging = shared_.d_scores[(scores_ + stood_by * (kScoreStages - 1)).slot()][group_];
    p_.write_gradient<T, 1>(item, key, d_k, own_rows, staging, warp_);
    p_.write_gradient<T, 2>(item, key, d_v, own_rows, staging, warp_);
  }

  __device__ __forceinline__ void write_bias_partials(const Item& item) {
    asm volatile("bar.sync 1, %0;" ::"n"(S::kKeyGroups * 128) : "memory");
    const int strip = warp_, column = strip * kSide + 2 * lane();
    if (group_ != 0 || strip >= strips) return;
    float2 total = {};
    UNROLLED(warp, 4 * S::kKeyGroups) {
      const float2 sums = shared_.d_v_sums[items_.slot()][strip][warp][lane()];
      total.x += sums.x, total.y += sums.y;
    }
    // Without a rotation, K's bias shifts all of a query's scores alike, which the softmax does not see.
    UNROLLED(i, 2) write_bias_partial(p_, item, 1, column + i, 0);
    UNROLLED(i, 2) write_bias_partial(p_, item, 2, column + i, i ? total.y : total.x);
  }

  const Parameters& p_;
  const kernels::AttentionProblem& problem_;
  Shared<strips>& shared_;
  const int group_, warp_;
  Turn<kItemStages> items_;
  Turn<1> keys_;
  Turn<S::kQueryStages> queries_;
  Turn<kScoreStages> scores_;
  Turn<S::kQueryTiles> residents_;  // that of the item's first tile
  int prepared_;                    // how many of the item's tiles are known to have their statistics
};

}  // namespace engine::sm90::backward

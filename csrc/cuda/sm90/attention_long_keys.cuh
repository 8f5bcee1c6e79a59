// The warpgroups of the long backward that own keys. Keys past the end are zeros that no query sees.
#pragma once

#include "cuda/sm90/attention_long.cuh"

namespace engine::sm90::long_backward {

template <class T, bool drops, int strips>
class KeyOwner {
  using S = Sizes<strips>;

 public:
  __device__ KeyOwner(const Parameters& p, Shared<strips>& shared, int owner, int warp)
      : p_(p),
        problem_(p.args.problem),
        shared_(shared),
        owner_(owner),
        warp_(warp),
        seed_(drops ? *problem_.dropout.key : 0) {}

  __device__ __forceinline__ void run() {
    Turn<1> keys;
    for (Turn<kItemStages> items;; ++items, ++keys) {
      shared_.items.wait_full(items);
      const Item item = uniform(shared_.item[items.slot()]);
      if (item.length == 0) return;
      shared_.keys.wait_full(keys);
      take_keys(item, item.first_row + owner_ * kSide + 16 * warp_);
      publish_shared();
      shared_.keys.release(keys);
      shared_.items.release(items);
    }
  }

 private:
  // `key` is the warp's first.
  __device__ __forceinline__ void take_keys(const Item& item, int key) {
    const KeyBias bias(problem_, item, key);
    KeyRowsMask::Drawn& mask = shared_.masks[4 * owner_ + warp_];
    Strips<strips> d_k, d_v;
    d_k.clear(), d_v.clear();
    int own_tile = owner_ / strips;  // the next whose dQ falls to this owner
#pragma unroll 1
    for (int tile = 0; tile < tiles_in(item); ++tile, ++queries_, ++scores_) {
      Accumulator scores, d_weights;
      const auto &q = shared_.q[queries_.slot()], &d_output = shared_.d_output[queries_.slot()];
      const Statistics& statistics = shared_.statistics[queries_.slot()];
      shared_.queries.wait_full(queries_);
      const ByQuery::Own log_sum_exp = statistics.log_sum_exp.own();  // now, as a load waits behind the products
      begin_products();
      row_dots<T>(scores, shared_.k[owner_], q);
      commit_products();
      row_dots<T>(d_weights, shared_.v[owner_], d_output);
      commit_products();
      if constexpr (drops) __syncwarp(), mask.draw(problem_.dropout, seed_, item, tile * kSide, key), __syncwarp();
      wait_products<1>(scores);
      bias.add_to(scores);
      exponentiate(scores, problem_.scale, log_sum_exp);
      const ByQuery::Own row_dot = statistics.row_dot.own();
      // This returns at once, but it keeps ptxas from moving the exponentials behind the wait for dP.
      scores.pin(), shared_.queries.wait_full(queries_);
      wait_products(d_weights);
      differentiate_softmax<drops>(scores, d_weights, row_dot, mask);

      Operand weights = rounded<T>(scores), d_scores = rounded<T>(d_weights);
      weights.pin(), d_scores.pin(), d_k.pin(), d_v.pin();
      begin_products();
      add_product<T>(d_v, weights, d_output);
      add_product<T>(d_k, d_scores, q);
      commit_products();
      const auto finish_tile = [&](auto pending) {
        shared_.scores.wait_empty(scores_);
        store_operand(d_scores, shared_.d_scores[scores_.slot()][owner_], warp_);
        shared_.scores.full(scores_).arrive();
        wait_products<pending.value>(d_k, d_v, weights, d_scores);
        shared_.queries.release(queries_);
      };
      // A tile late, so that the owners need not keep step, and one multiplies while another exponentiates.
      if (tile == own_tile + 1) {
        sum_last_tile([&] { finish_tile(std::integral_constant<int, 1>{}); });
        own_tile += S::kTilesApart;
      } else {
        finish_tile(std::integral_constant<int, 0>{});
      }
    }
    if (own_tile < tiles_in(item)) sum_last_tile([] {});
    const OwnRows own_rows(p_.args.rounded, item, key);
    Tile& staging = shared_.v[owner_][0];
    p_.write_gradient<T, 1>(item, key, d_k, own_rows, staging, warp_);
    p_.write_gradient<T, 2>(item, key, d_v, own_rows, staging, warp_);
  }

  // This owner's strip of dQ for the tile before `scores_`, over all the block's keys.
  template <class Meanwhile>
  __device__ __forceinline__ void sum_last_tile(Meanwhile&& meanwhile) {
    const Turn<kScoreStages> turn = scores_ + (2 * kScoreStages - 1);
    Accumulator d_q;
    shared_.scores.wait_full(turn);
    publish_shared();
    begin_products();
    UNROLLED(owner, S::kOwners)
      column_dots<T>(d_q, shared_.d_scores[turn.slot()][owner], shared_.k[owner][owner_ % strips], owner > 0);
    commit_products();
    meanwhile();
    shared_.sums[owner_].wait_empty(sums_);
    wait_products(d_q);
    shared_.scores.release(turn);
    shared_.d_q[owner_].store(d_q, warp_);
    shared_.sums[owner_].full(sums_).arrive();
    ++sums_;
  }

  const Parameters& p_;
  const kernels::AttentionProblem& problem_;
  Shared<strips>& shared_;
  const int owner_, warp_;
  const uint64_t seed_;
  Turn<kQueryStages> queries_;
  Turn<kScoreStages> scores_;
  Turn<1> sums_;
};

}  // namespace engine::sm90::long_backward

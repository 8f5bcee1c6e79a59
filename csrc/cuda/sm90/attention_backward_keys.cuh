// The warpgroups of the backward that own keys. Their scores are transposed, [keys, queries], so that the
// probabilities and dS go from registers straight into the products for dV and dK.
#pragma once

#include "cuda/sm90/attention_backward.cuh"
#include "cuda/sm90/attention_dropout.cuh"

namespace engine::sm90::backward {

// Adds what the earlier runs of a long sequence found for the warp's keys. False if a later run is to finish them.
__device__ __forceinline__ bool relay(const Parameters& p, const Item& item, int key, Accumulator& d_k,
                                      Accumulator& d_v) {
  if (item.length <= kRunLength || key >= item.length) return true;
  const int earlier = item.first_query / kRunLength - (p.args.problem.causal ? key / kRunLength : 0);
  const int64_t index = int64_t(item.head) * p.relays_per_head + item.first_token / 16 + item.sequence + key / 16;
  const auto values = [&](int i) { return i < 8 ? d_k.at + 4 * i : d_v.at + 4 * (i - 8); };
  if (earlier) {
    // The run before was drawn before this one, by a block that is running, so this wait ends.
    for (int count = 0; count < earlier;) {
      asm volatile("ld.acquire.gpu.s32 %0, [%1];" : "=r"(count) : "l"(p.relay_counts + index) : "memory");
    }
    __syncwarp();
    UNROLLED(i, 16) {
      const float4 sum = __ldcg(&p.relays[index].values[i][lane()]);
      values(i)[0] += sum.x, values(i)[1] += sum.y, values(i)[2] += sum.z, values(i)[3] += sum.w;
    }
  }
  if (item.first_query + kRunLength >= item.length) return true;
  UNROLLED(i, 16)
  __stcg(&p.relays[index].values[i][lane()], make_float4(values(i)[0], values(i)[1], values(i)[2], values(i)[3]));
  __syncwarp();
  if (lane() == 0) asm volatile("red.release.gpu.add.s32 [%0], 1;" ::"l"(p.relay_counts + index) : "memory");
  return false;
}

template <class T, bool drops>
class KeyOwner {
 public:
  __device__ KeyOwner(const Parameters& p, Shared& shared, int group, int warp)
      : p_(p),
        problem_(p.args.problem),
        shared_(shared),
        group_(group),
        warp_(warp),
        seed_(drops ? *problem_.dropout.key : 0) {}

  __device__ __forceinline__ void run() {
    for (;; ++items_) {
      shared_.items.wait_full(items_);
      const Item& item = shared_.item[items_.slot];
      if (item.length == 0) return;
      d_v_sums() = {};
      for (int key = group_ * kSide; key - group_ * kSide < keys_seen(p_, item); key += kKeysAtOnce, ++keys_) {
        shared_.keys.wait_full(keys_);
        key < item.length ? take_keys(item, key + 16 * warp_) : stand_by(item);
      }
      statistics_parities_ ^= ((1 << query_tiles(item)) - 1) << items_.slot * kQueryTiles;
      write_bias_partials(item);
      shared_.items.release(items_);
    }
  }

 private:
  __device__ float2& d_v_sums() { return shared_.d_v_sums[items_.slot][4 * group_ + warp_][lane()]; }

  // The sequence ends before this group's keys.
  __device__ __forceinline__ void stand_by(const Item& item) {
    shared_.keys.release(keys_);
    for (int tile = query_tiles(item); tile > 0; --tile, ++queries_, ++scores_) {
      shared_.queries.wait_full(queries_);
      shared_.queries.release(queries_);
      shared_.scores.wait_empty(scores_);
      shared_.scores.full(scores_).arrive();
    }
  }

  // `key` is the warp's first.
  __device__ __forceinline__ void take_keys(const Item& item, int key) {
    Operand k = load_operand(shared_.k[group_], warp_), v = load_operand(shared_.v[group_], warp_);
    shared_.keys.release(keys_);
    const float bias[2] = {key_bias(problem_, item, key + lane() / 4), key_bias(problem_, item, key + lane() / 4 + 8)};
    const bool masked = problem_.causal || __any_sync(cuda::kWholeWarp, bias[0] != 0 || bias[1] != 0);
    Accumulator d_k, d_v;
    d_k.clear(), d_v.clear();

    for (int tile = 0, tiles = query_tiles(item); tile < tiles; ++tile, ++queries_, ++scores_) {
      const Tile &q = shared_.q[queries_.slot], &d_output = shared_.d_output[queries_.slot];
      Accumulator scores, d_weights;
      shared_.queries.wait_full(queries_);
      k.pin(), v.pin();
      begin_products();
      row_dots<T>(scores, k, q);
      commit_products();
      row_dots<T>(d_weights, v, d_output);
      commit_products();
      KeyRowsMask mask;
      if constexpr (drops) mask.draw(problem_.dropout, seed_, item, item.first_query + tile * kSide, key), mask.pin();
      if (key < kKeysAtOnce) {
        shared_.statistics_ready[items_.slot][tile].wait(statistics_parities_ >> (items_.slot * kQueryTiles + tile) &
                                                         1);
      }
      const Statistics& statistics = shared_.statistics[items_.slot];
      const auto of_query = [&](const float* values, int i) {
        const float2 pair =
            reinterpret_cast<const float2*>(values + tile * kSide)[Accumulator::column(i) / 2 + lane() % 4];
        return i % 2 ? pair.y : pair.x;
      };

      wait_products<1>(scores);
      if (masked) mask_scores(scores, bias, key - item.first_query - tile * kSide);
      UNROLLED(i, 32)
      scores.at[i] = exp2_fast(fmaf(scores.at[i], problem_.scale * kLog2e, -of_query(statistics.log_sum_exp, i)));
      wait_products(d_weights);
      UNROLLED(bit, 32) {
        const int i = KeyRowsMask::element_of(bit);
        const float probability = scores.at[i], row_dot = of_query(statistics.row_dot, i);
        if constexpr (drops) {
          scores.at[i] = mask.keeps(bit) ? probability : 0.f;
          d_weights.at[i] = fmaf(scores.at[i], d_weights.at[i], -probability * row_dot);
        } else {
          d_weights.at[i] = probability * (d_weights.at[i] - row_dot);
        }
      }

      Operand weights = rounded<T>(scores), d_scores = rounded<T>(d_weights);
      weights.pin(), d_scores.pin(), d_k.pin(), d_v.pin();
      begin_products();
      add_product<T>(d_v, weights, d_output);
      add_product<T>(d_k, d_scores, q);
      commit_products();
      shared_.scores.wait_empty(scores_);
      store_operand(d_scores, shared_.d_scores[scores_.slot][group_], warp_);
      publish_shared();
      shared_.scores.full(scores_).arrive();
      wait_products(d_k, d_v);
      shared_.queries.release(queries_);
    }
    if (relay(p_, item, key, d_k, d_v)) write_gradients(item, key, d_k, d_v);
  }

  // `lead` is the warp's first key less the tile's first query.
  __device__ __forceinline__ void mask_scores(Accumulator& scores, const float (&bias)[2], int lead) const {
    const int hidden_before = problem_.causal ? lead + lane() / 4 - lane() % 4 * 2 : -kSide;
    UNROLLED(i, 32) {
      const int half = Accumulator::half(i);
      scores.at[i] = Accumulator::column(i) - 8 * half < hidden_before ? -INFINITY : scores.at[i] + bias[half];
    }
  }

  __device__ __forceinline__ void write_gradients(const Item& item, int key, const Accumulator& d_k,
                                                  const Accumulator& d_v) {
    const float v_scale = problem_.dropout.scale, k_scale = v_scale * problem_.scale;
    const float2 sums = column_sums(d_v);
    d_v_sums().x += sums.x * v_scale, d_v_sums().y += sums.y * v_scale;
    shared_.scores.wait_empty(scores_);  // the place of the next dS serves for staging until then
    Tile& staging = shared_.d_scores[scores_.slot][group_];
    const int64_t stride = 3 * problem_.hidden();
    write_rows(rounded<T>(d_k, k_scale, k_scale), staging, warp_, gradient_row<T>(p_, item, key, 1), stride,
               item.length - key);
    write_rows(rounded<T>(d_v, v_scale, v_scale), staging, warp_, gradient_row<T>(p_, item, key, 2), stride,
               item.length - key);
  }

  __device__ __forceinline__ void write_bias_partials(const Item& item) {
    asm volatile("bar.sync 1, %0;" ::"n"(kKeyGroups * 128) : "memory");
    if (group_ != 0 || warp_ != 0) return;
    float2 total = {};
    UNROLLED(warp, 4 * kKeyGroups) {
      const float2 sums = shared_.d_v_sums[items_.slot][warp][lane()];
      total.x += sums.x, total.y += sums.y;
    }
    // K's bias shifts all of a query's scores alike, which the softmax does not see.
    reinterpret_cast<float2*>(bias_partials(p_, item, 1))[lane()] = {};
    reinterpret_cast<float2*>(bias_partials(p_, item, 2))[lane()] = total;
  }

  const Parameters& p_;
  const kernels::AttentionProblem& problem_;
  Shared& shared_;
  const int group_, warp_;
  const uint64_t seed_;
  Turn<kItemStages> items_;
  Turn<1> keys_;
  Turn<kQueryStages> queries_;
  Turn<kScoreStages> scores_;
  uint32_t statistics_parities_ = 0;  // a bit for each of the barriers, which only an item with that tile uses
};

}  // namespace engine::sm90::backward

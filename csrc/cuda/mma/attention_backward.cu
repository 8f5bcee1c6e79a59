// One kernel keeps queries and sums dQ, and the next keeps keys and sums dK and dV. Both compute the scores, which
// costs two products in seven, but no sum crosses blocks: results repeat bit for bit, and there is no pass before or
// after.
#include "cuda/angles.cuh"
#include "cuda/mma/attention_walk.cuh"

namespace engine::mma {
namespace {

struct Arguments : kernels::AttentionBackward {
  Angles angles;
};

// Scales dQ or dK, turns it back under rotary positions, and writes it as `part` of d_qkv.
template <class Tiling, bool keys_are_rows>
__device__ __forceinline__ void store_gradient(typename Tiling::Results& gradient, float scale, int part,
                                               const Arguments& args, const Item& item,
                                               const Walk<Tiling, keys_are_rows>& walk) {
  const AttentionProblem& problem = args.problem;
  UNROLLED(r, Tiling::kM) {
    const auto element = [&](int i) -> float& { return gradient[r][i / 8].at[i % 8]; };
    UNROLLED(i, Tiling::kWidth / 2) element(i) *= scale;
    if (part == 2 || !args.angles.rotary.theta) continue;
    int positions[2];
    UNROLLED(half, 2) {
      const int row = min(walk.row(r, 2 * half), item.span.length - 1);
      positions[half] = args.angles.rotary.positions ? args.angles.rotary.positions[item.span.first + row] : row;
    }
    args.angles.template rotate<Tiling::kWidth, Tiling::kWidth>(positions, element);
  }
  walk.store(gradient,
             item.rows_of(args.d_qkv, 3 * problem.heads, problem.head_size, part * problem.heads + item.head));
}

// d_output . output of a row, by the four lanes that share it.
template <class Tiling>
__device__ __forceinline__ float row_dot(const HeadRows& d_output, const HeadRows& output, int row) {
  float sum = 0;
  UNROLLED(i, Tiling::Rows::kChunks / 4) {
    const int chunk = 4 * i + lane() % 4;
    const bool there = output.holds(row, chunk);
    const uint4 a = there ? *d_output.at(row, chunk) : uint4{}, b = there ? *output.at(row, chunk) : uint4{};
    UNROLLED(word, 4) {
      const float2 x = widen<typename Tiling::T>((&a.x)[word]), y = widen<typename Tiling::T>((&b.x)[word]);
      sum = fmaf(x.y, y.y, fmaf(x.x, y.x, sum));
    }
  }
  return warp_sum<4>(sum);
}

template <class Tiling, int blocks>
__global__ void __launch_bounds__(kThreads, blocks)
    mma_attention_query_gradient(const __grid_constant__ Arguments args, const Runs runs) {
  constexpr int kM = Tiling::kM, kN = Tiling::kN;
  await_earlier_kernels();
  const AttentionProblem& problem = args.problem;
  const Item item(problem, runs, Tiling::kRunLength);
  if (item.first_row >= item.span.length) return;
  Walk<Tiling, false> walk(problem, item);
  const HeadRows d_output = item.like_output(problem, args.d_output);
  float log_sums[kM][2], dots[kM][2];
  UNROLLED(i, 2 * kM) {
    const int row = walk.row(i / 2, 2 * (i % 2));
    log_sums[i / 2][i % 2] =
        row < item.span.length ? args.log_sum_exp[item.first_statistic(problem) + row] * kLog2e : INFINITY;
    dots[i / 2][i % 2] = row_dot<Tiling>(d_output, item.like_output(problem, args.output), row);
  }
  typename Tiling::Kept kept[2];
  typename Tiling::Results d_q = {};
  const bool biased = problem.bias.values.data;

  const auto load_bias = [&](const Columns<Tiling>& key) {
    if (biased) *key.numbers[0] = item.key_bias(problem, key.first);
  };
  walk.run({item.qkv(problem, 0), d_output}, kept, {item.qkv(problem, 1), item.qkv(problem, 2)}, load_bias,
           [&](const Columns<Tiling>& keys) {
             typename Tiling::Scores scores, d_weights;
             keys.of[0].dots(kept[0], scores);
             keys.of[1].dots(kept[1], d_weights);
             if (biased)
               UNROLLED(i, 8 * kM * kN)
                 scores[i / 8 % kM][i / 8 / kM].at[i % 8] += keys.spread(0, i / 8 / kM).at[i % 8];
             walk.hide(scores, keys.first);
             if (problem.dropout.key) {
               UNROLLED(r, kM)
                 UNROLLED(c, kN) {
                   const auto keep = walk.keep(r, c);
                   UNROLLED(i, 8) d_weights[r][c].at[i] *= keep[i] ? problem.dropout.scale : 0.f;
                 }
             }
             UNROLLED(r, kM)
               UNROLLED(i, 8 * kN) {
                 float& score = scores[r][i / 8].at[i % 8];
                 const float weight = exp2_fast(fmaf(score, problem.scale * kLog2e, -log_sums[r][Sums::half_of(i)]));
                 score = weight * (d_weights[r][i / 8].at[i % 8] - dots[r][Sums::half_of(i)]);
               }
             keys.of[0].add_weighted(scores, d_q);
           });

  UNROLLED(i, 2 * kM) {
    const int row = walk.row(i / 2, 2 * (i % 2));
    if (lane() % 4 == 0 && row < item.span.length)
      args.row_dots[item.first_statistic(problem) + row] = dots[i / 2][i % 2];
  }
  store_gradient<Tiling>(d_q, problem.scale, 0, args, item, walk);
}

template <class Tiling, int blocks>
__global__ void __launch_bounds__(kThreads, blocks)
    mma_attention_key_gradient(const __grid_constant__ Arguments args, const Runs runs) {
  constexpr int kM = Tiling::kM, kN = Tiling::kN;
  const AttentionProblem& problem = args.problem;
  // The kernel of the queries lets this one start only once all before it have ended, so the batch may be read now.
  const Item item(problem, runs, Tiling::kRunLength);
  if (item.first_row >= item.span.length) return;
  Walk<Tiling, true> walk(problem, item);
  await_earlier_kernels();
  typename Tiling::Kept kept[2];
  typename Tiling::Results d_k = {}, d_v = {};
  const bool biased = problem.bias.values.data;
  float biases[kM][2];
  UNROLLED(i, 2 * kM) biases[i / 2][i % 2] = biased ? item.key_bias(problem, walk.row(i / 2, 2 * (i % 2))) : 0.f;

  const auto load_statistics = [&](const Columns<Tiling>& query) {
    const int64_t index = item.first_statistic(problem) + query.first;
    copy_in<4>(query.numbers[0], args.log_sum_exp + index, query.first < item.span.length);
    copy_in<4>(query.numbers[1], args.row_dots + index, query.first < item.span.length);
  };
  walk.run({item.qkv(problem, 1), item.qkv(problem, 2)}, kept,
           {item.qkv(problem, 0), item.like_output(problem, args.d_output)}, load_statistics,
           [&](const Columns<Tiling>& queries) {
             typename Tiling::Scores weights, d_scores;
             queries.of[0].dots(kept[0], weights);
             queries.of[1].dots(kept[1], d_scores);
             if (biased)
               UNROLLED(i, 8 * kM * kN)
                 weights[i / 8 % kM][i / 8 / kM].at[i % 8] += biases[i / 8 % kM][Sums::half_of(i)];
             walk.hide(weights, queries.first);
             Sums dots[kN];
             UNROLLED(c, kN) {
               const Sums log_sums = queries.spread(0, c);
               dots[c] = queries.spread(1, c);
               UNROLLED(r, kM)
                 UNROLLED(i, 8)
                   weights[r][c].at[i] =
                       exp2_fast(fmaf(weights[r][c].at[i], problem.scale * kLog2e, -log_sums.at[i] * kLog2e));
             }
             const auto through_softmax = [&](auto drops) {
               UNROLLED(r, kM)
                 UNROLLED(c, kN) {
                   const auto keep = drops ? walk.keep(r, c) : decltype(walk.keep(r, c)){~0u};
                   UNROLLED(i, 8) {
                     float &weight = weights[r][c].at[i], &d = d_scores[r][c].at[i];
                     d = weight *
                         (drops ? fmaf(d, keep[i] ? problem.dropout.scale : 0.f, -dots[c].at[i]) : d - dots[c].at[i]);
                     weight = keep[i] ? weight : 0.f;
                   }
                 }
             };
             problem.dropout.key ? through_softmax(std::true_type{}) : through_softmax(std::false_type{});
             queries.of[1].add_weighted(weights, d_v);
             queries.of[0].add_weighted(d_scores, d_k);
           });

  store_gradient<Tiling>(d_k, problem.scale, 1, args, item, walk);
  store_gradient<Tiling>(d_v, problem.dropout.scale, 2, args, item, walk);
}

}  // namespace
}  // namespace engine::mma

namespace engine::kernels {

void MmaAttentionBackward::on_cuda(const Gpu& gpu) const {
  using namespace mma;
  const Arguments arguments{args, Angles::of(rotary, true)};
  dispatch_head(args.problem, [&](auto tag, auto width) {
    using T = typename decltype(tag)::type;
    using Tiles = Tiling<T, width.value, 1, 1>;
    launch<Tiles, mma_attention_query_gradient<Tiles, width.value <= 64 ? 4 : 2>>(arguments, args.problem, 2, gpu);
    launch<Tiles, mma_attention_key_gradient<Tiles, width.value <= 64 ? 3 : 2>>(arguments, args.problem, 2, gpu);
  });
}

}  // namespace engine::kernels

#include "cuda/mma/attention_walk.cuh"

namespace engine::mma {
namespace {

// The running softmax of a thread's rows, in powers of two. A row's reference moves only when a score exceeds it by
// much, which after the first keys is rare, so the usual step neither compares lanes nor rescales the output.
template <class Tiling>
class Softmax {
  static constexpr int kM = Tiling::kM, kN = Tiling::kN;

 public:
  float reference[kM][2], total[kM][2] = {};

  __device__ Softmax() {
    UNROLLED(i, 2 * kM) reference[i / 2][i % 2] = -INFINITY;
  }

  // Turns scores into weights.
  __device__ __forceinline__ void weigh(typename Tiling::Scores& scores, typename Tiling::Results& output,
                                        float scale) {
    constexpr float kSlack = 8;  // keeps the weights within the range of fp16
    float top[kM][2];
    bool moves = false;
    UNROLLED(r, kM) {
      top[r][0] = scores[r][0].at[0], top[r][1] = scores[r][0].at[2];
      UNROLLED(i, 8 * kN) top[r][Sums::half_of(i)] = fmaxf(top[r][Sums::half_of(i)], scores[r][i / 8].at[i % 8]);
      UNROLLED(half, 2) moves |= fmaf(top[r][half], scale, -kSlack) > reference[r][half];
    }
    if (__any_sync(kWholeWarp, moves)) {
      UNROLLED(r, kM) {
        float decay[2];
        UNROLLED(half, 2) {
          const float before = reference[r][half];
          reference[r][half] = fmaxf(before, warp_max<4>(top[r][half]) * scale);
          decay[half] = exp2_fast(before - finite_reference(r, half));
          total[r][half] *= decay[half];
        }
        UNROLLED(i, Tiling::kWidth / 2) output[r][i / 8].at[i % 8] *= decay[Sums::half_of(i)];
      }
    }
    UNROLLED(r, kM)
      UNROLLED(i, 8 * kN) {
        float& score = scores[r][i / 8].at[i % 8];
        score = exp2_fast(fmaf(score, scale, -finite_reference(r, Sums::half_of(i))));
        total[r][Sums::half_of(i)] += score;
      }
  }

 private:
  __device__ float finite_reference(int r, int half) const { return fmaxf(reference[r][half], -3e38f); }
};

template <class Tiling, int blocks>
__global__ void __launch_bounds__(kThreads, blocks)
    mma_attention_forward(const __grid_constant__ kernels::AttentionForward args, const Runs runs) {
  constexpr int kM = Tiling::kM, kN = Tiling::kN;
  await_earlier_kernels();
  const AttentionProblem& problem = args.problem;
  const Item item(problem, runs, Tiling::kRunLength);
  if (item.first_row >= item.span.length) return;
  Walk<Tiling, false> walk(problem, item);
  typename Tiling::Kept q[1];
  typename Tiling::Results output = {};
  Softmax<Tiling> softmax;
  const bool biased = problem.bias.values.data;

  const auto load_bias = [&](const Columns<Tiling>& key) {
    if (biased) *key.numbers[0] = item.key_bias(problem, key.first);
  };
  walk.run({item.qkv(problem, 0)}, q, {item.qkv(problem, 1), item.qkv(problem, 2)}, load_bias,
           [&](const Columns<Tiling>& keys) {
             typename Tiling::Scores scores;
             keys.of[0].dots(q[0], scores);
             if (biased)
               UNROLLED(i, 8 * kM * kN)
                 scores[i / 8 % kM][i / 8 / kM].at[i % 8] += keys.spread(0, i / 8 / kM).at[i % 8];
             walk.hide(scores, keys.first);
             softmax.weigh(scores, output, problem.scale * kLog2e);
             if (problem.dropout.key) {
               UNROLLED(r, kM)
                 UNROLLED(c, kN) {
                   const auto keep = walk.keep(r, c);
                   UNROLLED(i, 8) scores[r][c].at[i] = keep[i] ? scores[r][c].at[i] : 0.f;
                 }
             }
             keys.of[1].add_weighted(scores, output);
           });

  UNROLLED(r, kM) {
    float share[2];
    UNROLLED(half, 2) {
      const float total = warp_sum<4>(softmax.total[r][half]);
      const int row = walk.row(r, 2 * half);
      share[half] = total == 0 ? 0.f : __fdividef(problem.dropout.scale, total);
      if (lane() % 4 == 0 && row < item.span.length) {
        args.log_sum_exp[item.first_statistic(problem) + row] =
            total == 0 ? INFINITY : (softmax.reference[r][half] + __log2f(total)) * (1 / kLog2e);
      }
    }
    UNROLLED(i, Tiling::kWidth / 2) output[r][i / 8].at[i % 8] *= share[Sums::half_of(i)];
  }
  walk.store(output, item.like_output(problem, args.output));
}

template <int count>
using Blocks = std::integral_constant<int, count>;  // on a multiprocessor

}  // namespace
}  // namespace engine::mma

namespace engine::kernels {

void MmaAttentionForward::on_cuda(const Gpu& gpu) const {
  using namespace mma;
  dispatch_head(args.problem, [&](auto tag, auto width) {
    using T = typename decltype(tag)::type;
    const auto run = [&](auto tiling, auto blocks) {
      using Tiles = decltype(tiling);
      launch<Tiles, mma_attention_forward<Tiles, blocks.value>>(args, args.problem, 1, gpu);
    };
    // With twice the rows a warp reads shared memory half as often, but does more work outside a window.
    if constexpr (width.value == 64) {
      if (!args.problem.band.has_window() && args.problem.sequences.max_length > 128)
        return run(Tiling<T, 64, 2, 2>{}, Blocks<3>{});
    }
    run(Tiling<T, width.value, 1, 2>{}, Blocks<(width.value <= 64 ? 4 : 3)>{});
  });
}

}  // namespace engine::kernels

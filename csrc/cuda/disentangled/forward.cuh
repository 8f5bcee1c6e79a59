#pragma once

#include "cuda/disentangled/scores.cuh"

namespace engine::disentangled {

constexpr int kForwardBlocks = 3;  // So many fit on a multiprocessor of Hopper, and hide one another's waits.

template <class T>
struct ForwardShared {
  Tile k, v[2], position_keys[2], position_queries[2];
  Window<T> window;
  ByColumn biases;
};

// The running softmax of a thread's two rows, in powers of two. A row's reference moves only once a score is well above
// it, which after the first keys is rare.
struct Softmax {
  float top[2] = {-INFINITY, -INFINITY}, total[2] = {0, 0};

  // Scores become weights.
  __device__ __forceinline__ void add(Strip& scores, Strip& output, float scale) {
    constexpr float kSlack = 8;  // which leaves the weights within the range of fp16
    float most[4] = {scores[0], scores[1], scores[2], scores[3]};
    UNROLLED(i, 32) most[i % 4] = fmaxf(most[i % 4], scores[i]);
    UNROLLED(half, 2) most[half] = fmaxf(most[2 * half], most[2 * half + 1]) * scale;
    if (__any_sync(kWholeWarp, most[0] > top[0] + kSlack || most[1] > top[1] + kSlack)) {
      float decay[2];
      UNROLLED(half, 2) {
        const float before = top[half];
        top[half] = fmaxf(before, warp_max<4>(most[half]));
        decay[half] = exp2_fast(before - reference(half));
        total[half] *= decay[half];
      }
      UNROLLED(i, 32) output[i] *= decay[Strip::half(i)];
    }
    const float less[2] = {reference(0), reference(1)};
    UNROLLED(i, 32) {
      scores[i] = exp2_fast(fmaf(scores[i], scale, -less[Strip::half(i)]));
      total[Strip::half(i)] += scores[i];
    }
  }

  __device__ float reference(int half) const { return top[half] == -INFINITY ? 0.f : top[half]; }
};

template <class Products, class T = typename Products::T>
__global__ void __launch_bounds__(kThreads, kForwardBlocks)
    disentangled_forward(const __grid_constant__ kernels::DisentangledForward call) {
  extern __shared__ Tile memory[];
  auto& shared = *reinterpret_cast<ForwardShared<T>*>(memory);
  const kernels::AttentionForward& args = call.args;
  const AttentionProblem& problem = args.problem;
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  for_each_item(problem, [&](const Item& item) {
    const auto load_positions = [&](int step) {
      shared.position_keys[step & 1].template load<false>(item.positions(false, step, false), 0);
      shared.position_queries[step & 1].template load<false>(item.positions(true, step, false), 0);
    };
    const auto load = [&](int step) {
      shared.k.load(item.qkv(1), kRows * step), shared.v[step & 1].load(item.qkv(2), kRows * step),
          load_positions(step);
    };
    shared.v[1].load(item.qkv(0), kRows * item.tile);
    load_positions(-1), load(0);
    const int row = kRows * item.tile + kSide * warp;
    const Masking<false> masking(item, row);
    Softmax softmax;
    Strip output{};
    Products::publish_copies(), await_copies();
    Left q = Left::read(shared.v[1], warp);

#pragma unroll 1
    for (int step = 0;;) {
      const int now = step & 1;
      Strip scores;
      KeepMask<false> mask;
      find_scores<Products>(scores, q, shared.k, {shared.position_keys[now ^ 1], shared.position_keys[now]},
                            {shared.position_queries[now ^ 1], shared.position_queries[now]}, shared.window, warp, [&] {
                              if (problem.dropout.key) mask.draw(item, __ldg(problem.dropout.key), row, kRows * step);
                            });
      masking.fetch(shared.biases, kRows * step);
      __syncthreads();
      if (step + 1 < item.tiles()) load(step + 1);
      shared.window.add_columns(scores, warp);
      masking.apply(scores, shared.biases, kRows * step);
      softmax.add(scores, output, problem.scale * kLog2e);
      if (problem.dropout.key) {
        UNROLLED(i, 32) scores[i] = mask.keeps(i) ? scores[i] : 0.f;
      }
      Left weights = Left::rounded<T>(scores);
      weights.pin();
      Products::add_weighted(output, weights, shared.v[now]);
      Products::wait(output, weights);
      if (++step == item.tiles()) break;
      Products::publish_copies(), await_copies();
    }

    UNROLLED(half, 2) {
      const float total = warp_sum<4>(softmax.total[half]);
      const int query = row + lane() / 4 + 8 * half;
      if (lane() % 4 == 0 && query < item.span.length) {
        args.log_sum_exp[item.statistic(query)] =
            total == 0 ? INFINITY : (softmax.top[half] + __log2f(total)) * (1 / kLog2e);
      }
      const float share = total == 0 ? 0.f : __fdividef(problem.dropout.scale, total);
      UNROLLED(i, 32) output[i] *= Strip::half(i) == half ? share : 1.f;
    }
    shared.k.template rows<T>().from(kSide * warp).store(output.fragments, item.rows(args.output), row);
  });
}

}  // namespace engine::disentangled

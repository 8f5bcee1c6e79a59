// Backward is one kernel, run twice, since queries and keys play the same part in the scores. The owners of queries
// find dQ, the gradient of the position keys and each query's dO . O. The owners of keys then find dK, dV and the
// gradient of the position queries. Both rebuild the scores, and in return no sum crosses blocks.
#pragma once

#include "cuda/disentangled/position_sums.cuh"
#include "cuda/disentangled/scores.cuh"

namespace engine::disentangled {

constexpr int kBackwardBlocks = 2;  // on each multiprocessor

// An owner of queries has Q and dO, and meets K and V. An owner of keys has it the other way round.
template <class Products>
struct BackwardShared {
  Tile own, others[Products::kStages], other_values[Products::kStages], own_positions[3], other_positions[2];
  ByOffset d_scores;
  Window<typename Products::T> window;
  ByColumn biases, log_sum_exp, row_dots;
};

// Of one query.
struct Statistics {
  float log_sum_exp = INFINITY;  // to base 2; past the end of the sequence, it zeroes the probabilities
  float row_dot = 0;             // dO . O, without dropout's scale
};

template <class Products, bool of_keys>
class Owner {
  using T = typename Products::T;

 public:
  __device__ Owner(const kernels::AttentionBackward& args, BackwardShared<Products>& shared,
                   PositionSums<of_keys>& sums, const Item& item, int warp)
      : args_(args),
        problem_(args.problem),
        shared_(shared),
        sums_(sums),
        item_(item),
        warp_(warp),
        row_(kRows * item.tile + kSide * warp) {}

  __device__ __forceinline__ void run() {
    shared_.own.load(item_.qkv(of_keys), kRows * item_.tile);
    shared_.d_scores.spare(0).load(values_of(of_keys), kRows * item_.tile);
    if (!of_keys) shared_.d_scores.spare(1).load(item_.rows(args_.output), kRows * item_.tile);
    load_positions(-1), load_positions(0), load_others(0);
    const Masking<of_keys> masking(item_, row_);
    Products::publish_copies(), await_copies();
    own_ = Left::read(shared_.own, warp_), own_values_ = Left::read(shared_.d_scores.spare(0), warp_);
    if (!of_keys) find_statistics();

#pragma unroll 1
    for (int step = 0; step < item_.tiles(); ++step) take_step(step, masking);
    __syncthreads();
    shared_.d_scores.write({}, item_.tiles(), warp_);
    __syncthreads();
    through_positions(item_.tiles());
    sums_.end_item(item_);

    write(d_own_, of_keys, problem_.scale * problem_.dropout.scale);
    if (of_keys) write(d_v_, 2, problem_.dropout.scale);
  }

 private:
  __device__ HeadRows values_of(bool keys) const { return keys ? item_.qkv(2) : item_.rows(args_.d_output); }
  __device__ Tile& own_positions(int step) { return shared_.own_positions[unsigned(step + 1) % 3]; }

  __device__ __forceinline__ void load_positions(int step) {
    own_positions(step).template load<false>(item_.positions(of_keys, step, of_keys), 0);
    shared_.other_positions[step & 1].template load<false>(item_.positions(!of_keys, step, of_keys), 0);
  }
  __device__ __forceinline__ void load_others(int step) {
    shared_.others[step % Products::kStages].load(item_.qkv(!of_keys), kRows * step);
    shared_.other_values[step % Products::kStages].load(values_of(!of_keys), kRows * step);
  }

  __device__ __forceinline__ void find_statistics() {
    Left output = Left::read(shared_.d_scores.spare(1), warp_);
    UNROLLED(i, 16) {
      const float2 a = widen<T>(output.pair(i)), b = widen<T>(own_values_.pair(i));
      statistics_[i % 2].row_dot += a.x * b.x + a.y * b.y;
    }
    UNROLLED(half, 2) {
      Statistics& own = statistics_[half];
      own.row_dot = __fdividef(warp_sum<4>(own.row_dot), problem_.dropout.scale);
      const int query = row_ + lane() / 4 + 8 * half;
      if (query >= item_.span.length) continue;
      own.log_sum_exp = args_.log_sum_exp[item_.statistic(query)] * kLog2e;
      if (lane() % 4 == 0) args_.row_dots[item_.statistic(query)] = own.row_dot;
    }
  }

  __device__ __forceinline__ void take_step(int step, const Masking<of_keys>& masking) {
    Tile &others = shared_.others[step % Products::kStages],
         &other_values = shared_.other_values[step % Products::kStages];
    const bool more = step + 1 < item_.tiles();
    // Half of the threads fetch the one statistic of the columns, and the rest the other.
    const int column = kRows * step + threadIdx.x % kRows;
    const bool of_dots = threadIdx.x >= kRows;
    float fetched = of_dots ? 0 : INFINITY;
    if (of_keys && column < item_.span.length)
      fetched = (of_dots ? args_.row_dots : args_.log_sum_exp)[item_.statistic(column)];

    Strip scores, gradient;
    KeepMask<of_keys> mask;
    find_scores<Products>(scores, own_, others, {own_positions(step - 1), own_positions(step)},
                          {shared_.other_positions[~step & 1], shared_.other_positions[step & 1]}, shared_.window,
                          warp_, [&] {
                            if (problem_.dropout.key) mask.draw(item_, __ldg(problem_.dropout.key), row_, kRows * step);
                          });
    Products::dots(gradient, own_values_, other_values);
    masking.fetch(shared_.biases, kRows * step);
    if (of_keys)
      (of_dots ? shared_.row_dots : shared_.log_sum_exp).values[threadIdx.x % kRows] = fetched * (of_dots ? 1 : kLog2e);
    __syncthreads();
    if (more) load_positions(step + 1);
    if (more && Products::kStages > 1) load_others(step + 1);

    shared_.window.add_columns(scores, warp_);
    Products::wait(gradient);
    masking.apply(scores, shared_.biases, kRows * step);
    UNROLLED(i, 32) {
      const Statistics query = of_keys ? Statistics{shared_.log_sum_exp.of_element(i), shared_.row_dots.of_element(i)}
                                       : statistics_[Strip::half(i)];
      const float probability = exp2_fast(fmaf(scores[i], problem_.scale * kLog2e, -query.log_sum_exp));
      scores[i] = mask.keeps(i) ? probability : 0.f;
      gradient[i] = fmaf(scores[i], gradient[i], -probability * query.row_dot);
    }
    masking.apply_to_gradient(gradient, shared_.biases);

    Left d_scores = Left::rounded<T>(gradient), weights = Left::rounded<T>(scores);
    d_scores.pin();
    if (of_keys) weights.pin(), d_v_.pin();
    if (step == 0) shared_.d_scores.write({}, -1, warp_);
    Products::add_weighted(d_own_, d_scores, others);
    if (of_keys) Products::add_weighted(d_v_, weights, other_values);
    shared_.d_scores.write(d_scores, step, warp_);
    of_keys ? Products::wait(d_own_, d_v_, d_scores, weights) : Products::wait(d_own_, d_scores);
    Products::publish_copies(), await_copies();
    if (more && Products::kStages == 1) load_others(step + 1);
    through_positions(step);
    if (Products::kStages == 1) await_copies();
  }

  // The gradients by way of the block of offsets that `step` completed.
  __device__ __forceinline__ void through_positions(int step) {
    Left by_offset = shared_.d_scores.template read<true>(step, warp_);
    Left by_row = shared_.d_scores.template read<false>(step, warp_);
    Strip d_positions;
    Products::weighted(d_positions, by_offset, shared_.own);
    Products::add_weighted(d_own_, by_row, own_positions(step - 1));
    Products::template wait<1>(d_positions, by_offset);
    if (args_.d_relative) sums_.add(d_positions, item_, step);
    Products::wait(d_own_, by_row);
  }

  __device__ __forceinline__ void write(Strip& sums, int part, float scale) {
    UNROLLED(i, 32) sums[i] *= scale;
    shared_.window.staging(warp_).store(sums.fragments, item_.rows(args_.d_qkv, part, 3), row_);
  }

  const kernels::AttentionBackward& args_;
  const AttentionProblem& problem_;
  BackwardShared<Products>& shared_;
  PositionSums<of_keys>& sums_;
  const Item& item_;
  const int warp_, row_;
  Left own_, own_values_;
  Strip d_own_{}, d_v_{};
  Statistics statistics_[2];  // of an owner of queries
};

template <class Products, bool of_keys>
__global__ void __launch_bounds__(kThreads, kBackwardBlocks)
    disentangled_backward(const __grid_constant__ kernels::DisentangledBackward call) {
  const kernels::AttentionBackward& args = call.args;
  extern __shared__ Tile memory[];
  auto& shared = *reinterpret_cast<BackwardShared<Products>*>(memory);
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  PositionSums<of_keys> sums(call);
  for_each_item(args.problem,
                [&](const Item& item) { Owner<Products, of_keys>(args, shared, sums, item, warp).run(); });
  if (args.d_relative) sums.zero_the_rest();
}

}  // namespace engine::disentangled

// The backward for heads above 64 whose K and V serve a group of heads, or whose Q and K have a norm. One kernel sums
// dQ, and a second sums dK and dV over a whole group. Both rebuild the scores, but no sum crosses blocks, and a warp
// ends with whole rows, which it takes back through the rotation and the norm in its registers.
//
// A block is one warpgroup with 64 rows of its own. Two fit on a multiprocessor, so one multiplies while the other
// starts, exponentiates or writes.
#pragma once

#include "cuda/sm90/attention_gradients.cuh"

namespace engine::sm90::grouped {

constexpr int kStrips = 2, kStages = 2, kThreads = 128;

using Rows = Tile[kStrips];

struct Parameters : GradientParameters {
  TileSource output, unnormed;
  kernels::QkNorm norm;
  Statistics* statistics;  // [most_runs, heads], which the first kernel leaves for the second
  float* scale_partials;   // [most_runs, heads, 2, head_size], zeroed; may be null

  __device__ int64_t place_of(const Run& run, int head) const {
    return int64_t(work.number_of(run)) * args.problem.heads + head;
  }
};

// The sides of the two products that give the scores and the gradient of the weights: Q and dO, or K and V.
struct Factors {
  Rows of_scores, of_d_weights;
};

struct Shared {
  Factors own, passing[kStages];
  union {
    Rows output;
    Statistics statistics[kStages];
    float2 column_sums[kStrips][4][32];
  };
  Barrier own_full, passing_full[kStages];

  __device__ __forceinline__ void init() {
    if (threadIdx.x == 0) {
      own_full.init(1);
      for (Barrier& barrier : passing_full) barrier.init(1);
      publish_shared();
    }
    __syncthreads();
  }
  __device__ __forceinline__ Factors& await(unsigned step) {
    passing_full[step % kStages].wait(step / kStages % 2);
    return passing[step % kStages];
  }
};
static_assert(2 * (sizeof(Shared) + 1024) <= 228 * 1024, "two blocks share a multiprocessor");

// The first warp loads each step two ahead, by `load(step, into, barrier)`. The block's rows as they were before their
// norm follow the last step, as one more.
template <class Load>
__device__ __forceinline__ void request(const Parameters& p, Shared& shared, const Item& item, int qk_head, int step,
                                        int steps, const Load& load) {
  Factors& into = shared.passing[step % kStages];
  Barrier& full = shared.passing_full[step % kStages];
  if (step < steps) {
    load(step, into, full);
  } else if (step == steps && p.norm.scales) {
    full.arrive_expecting(sizeof(Rows));
    p.unnormed.load(into.of_scores, item.span(), item.first_row, qk_head, full);
  }
}

template <class T>
__device__ __forceinline__ void start_scores(Accumulator& scores, Accumulator& d_weights, const Factors& own,
                                             const Factors& passing) {
  begin_products();
  row_dots<T>(scores, own.of_scores, passing.of_scores);
  commit_products();
  row_dots<T>(d_weights, own.of_d_weights, passing.of_d_weights);
  commit_products();
}

// Takes `gradient` back through the norm of `unnormed`, and leaves the warp's part of the gradient of its scales in
// `shared`. The sequence has `rows` from the warp's first on.
template <class T>
__device__ __forceinline__ void pass_through_norm(Strips<kStrips>& gradient, Rows& unnormed, kernels::QkNorm norm,
                                                  int rows, int head_size, Shared& shared, int warp) {
  const Operands<kStrips> given = held<true>(unnormed, warp);
  const auto x = [&](int s, int i) {
    const float2 pair = cuda::widen<T>(given[s].at[i / 2]);
    return i % 2 ? pair.y : pair.x;
  };
  float inverse[2] = {}, along[2] = {};
  UNROLLED(s, kStrips)
    UNROLLED(i, 32) inverse[Accumulator::half(i)] = fmaf(x(s, i), x(s, i), inverse[Accumulator::half(i)]);
  UNROLLED(half, 2) {
    const float mean_square = __fdividef(cuda::warp_sum<4>(inverse[half]), head_size);
    inverse[half] = lane() / 4 + 8 * half < rows ? rsqrtf(mean_square + norm.epsilon) : 0;
  }
  UNROLLED(s, kStrips) {
    Accumulator d_scales;
    UNROLLED(i, 32) {
      const int half = Accumulator::half(i), column = s * kSide + Accumulator::column(i) + lane() % 4 * 2;
      const float scale = __ldg(norm.scales + min(column, head_size - 1));  // Past the head, the gradient is zero.
      d_scales.at[i] = gradient.strip[s].at[i] * (x(s, i) * inverse[half]);
      gradient.strip[s].at[i] *= scale;
      along[half] = fmaf(d_scales.at[i], scale, along[half]);
    }
    shared.column_sums[s][warp][lane()] = column_sums(d_scales);
  }
  UNROLLED(half, 2) along[half] = __fdividef(cuda::warp_sum<4>(along[half]), head_size) * inverse[half];
  UNROLLED(s, kStrips)
    UNROLLED(i, 32) {
      const int half = Accumulator::half(i);
      gradient.strip[s].at[i] = inverse[half] * fmaf(-x(s, i), along[half], gradient.strip[s].at[i]);
    }
}

// Writes the warp's rows of one head of the gradient, once no product runs any more.
template <class T>
class RowWriter {
 public:
  __device__ RowWriter(const Parameters& p, Shared& shared, const Item& item, int warp)
      : p_(p),
        shared_(shared),
        item_(item),
        warp_(warp),
        row_(item.first_row + 16 * warp),
        own_rows_(p.args.rounded, item, row_) {}

  // `head` counts among all those of a row.
  __device__ __forceinline__ void write(const Strips<kStrips>& gradient, int head, float scale) const {
    const kernels::AttentionProblem& problem = p_.args.problem;
    const Window<T, Fp8Format::e5m2> rows{
        p_.args.d_qkv,       own_rows_,        problem.qkv_width(), item_.first_token + row_, head * problem.head_size,
        item_.length - row_, problem.head_size};
    UNROLLED(s, kStrips)
      write_rows(rounded<T>(gradient.strip[s], scale, scale), shared_.own.of_scores[s], warp_, s, rows);
  }

  // For the sums of dQ (`part` 0) or dK (1), after `steps` steps.
  __device__ __forceinline__ void finish(Strips<kStrips>& sums, int part, int steps) const {
    const kernels::AttentionProblem& problem = p_.args.problem;
    p_.rotate_back(item_, row_, sums);
    if (p_.norm.scales) {
      const kernels::QkNorm norm{p_.norm.scales + part * problem.head_size, p_.norm.epsilon};
      pass_through_norm<T>(sums, shared_.await(steps).of_scores, norm, item_.length - row_, problem.head_size, shared_,
                           warp_);
    }
    write(sums, part * problem.heads + item_.head, problem.scale);
    if (!p_.scale_partials) return;
    __syncthreads();
    const int column = threadIdx.x;
    float total = 0;
    UNROLLED(warp, 4) total += (&shared_.column_sums[column / kSide][warp]->x)[column % kSide];
    if (column < problem.head_size)
      p_.scale_partials[(2 * p_.place_of(item_, item_.head) + part) * problem.head_size + column] =
          total * problem.scale;
  }

 private:
  const Parameters& p_;
  Shared& shared_;
  const Item& item_;
  const int warp_, row_;
  const OwnRows own_rows_;
};

}  // namespace engine::sm90::grouped

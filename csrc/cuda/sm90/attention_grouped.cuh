// The backward for heads above 64 whose K and V serve a group of heads, or whose Q and K have a norm. One kernel sums
// dQ, and a second sums dK and dV over a whole group. Both rebuild the scores, but no sum crosses blocks, and a warp
// ends with whole rows, which it takes back through the rotation and the norm in its registers.
//
// A block has two teams that work apart, so one multiplies while the other exponentiates or writes. In each, a
// warpgroup has 64 rows of its own, and one warp loads for it. An item has only a few steps, so that warp starts on the
// next one while the warpgroup still writes.
#pragma once

#include "cuda/sm90/attention_gradients.cuh"

namespace engine::sm90::grouped {

constexpr int kStrips = 2, kTeams = 2, kThreads = 128 * (1 + kTeams);
constexpr int kSlots = 5;

using Rows = Tile[kStrips];

struct Parameters : GradientParameters {
  TileSource output, unnormed;
  kernels::QkNorm norm;
  Statistics* statistics;  // [most_runs, heads], which the first kernel leaves for the second
  float* scale_partials;   // [most_runs, heads, 2, head_size], zeroed; may be null

  __device__ int64_t place_of(const Run& run, int head) const {
    return int64_t(work.number_of(run)) * args.problem.heads + head;
  }
  __device__ Range keys_of(const Item& item) const {
    return args.problem.band.keys_of(item.first_row, kSide, item.length).aligned(kSide);
  }
  __device__ Range queries_of(const Item& item) const {
    return args.problem.band.queries_of(item.first_row, kSide, item.length).aligned(kSide);
  }
};

// A step multiplies Q with K for the scores, and dO with V for the gradient of the weights. One side of each product is
// the item's own, and the other passes through the ring: first that for the weights, then that for the scores.
struct TeamTiles {
  Rows of_scores, of_d_weights, passing[kSlots];
};
struct TeamState {
  Statistics statistics[2];  // of alternate steps; the ring is too short for a third step's to arrive
  Item item;
  Ring<1> own;
  Ring<kSlots> passing;
};
struct Shared {
  TeamTiles tiles[kTeams];
  TeamState state[kTeams];
};

// The loading warp's side of a team.
class Loader {
 public:
  __device__ Loader(const Parameters& p, TeamTiles& tiles, TeamState& state) : p_(p), tiles_(tiles), state_(state) {}

  __device__ __forceinline__ Item next_item() const { return uniform(p_.work.next(kTeams * gridDim.x)); }
  __device__ __forceinline__ void await_room() { state_.own.wait_empty(own_); }

  // Hands over the item and the rows that it owns. Returns false at the end of the work.
  __device__ __forceinline__ bool begin(const Item& item, int scores_head, const TileSource& of_d_weights,
                                        int d_weights_head) {
    Barrier& full = state_.own.full(own_);
    ++own_;
    if (lane() == 0) state_.item = item;
    full.arrive_expecting(item.length ? 2 * sizeof(Rows) : 0);
    if (item.length == 0) return false;
    p_.qkv.load(tiles_.of_scores, item.span(), item.first_row, scores_head, full);
    of_d_weights.load(tiles_.of_d_weights, item.span(), item.first_row, d_weights_head, full);
    return true;
  }

  // Fills the next slot. The caller copies `more_bytes` under the barrier that it gets.
  __device__ __forceinline__ Barrier& pass(const TileSource& source, const Item& item, int row, int head,
                                           int more_bytes = 0) {
    state_.passing.wait_empty(turn_);
    Barrier& full = state_.passing.full(turn_);
    full.arrive_expecting(sizeof(Rows) + more_bytes);
    source.load(tiles_.passing[turn_.slot()], item.span(), row, head, full);
    return ++turn_, full;
  }

  // An item's last slot has its rows as they were before their norm, if any, and the results leave through it.
  __device__ __forceinline__ void end(const Item& item, int head) {
    if (p_.norm.scales) return void(pass(p_.unnormed, item, item.first_row, head));
    state_.passing.wait_empty(turn_);
    state_.passing.full(turn_).arrive();
    ++turn_;
  }

 private:
  const Parameters& p_;
  TeamTiles& tiles_;
  TeamState& state_;
  Turn<1> own_;
  Turn<kSlots> turn_;
};

// A warp of a team's warpgroup.
struct Worker {
  const Parameters& p;
  TeamTiles& tiles;
  TeamState& state;
  const int team, warp;
  Turn<1> own{};
  Turn<kSlots> next{};

  __device__ __forceinline__ Item await_item() { return state.own.wait_full(own), uniform(state.item); }
  __device__ __forceinline__ void release_own() { state.own.release(own), ++own; }

  // Waits for the next slot.
  __device__ __forceinline__ Turn<kSlots> take() {
    const Turn<kSlots> turn = next;
    return state.passing.wait_full(turn), ++next, turn;
  }
  __device__ __forceinline__ Rows& operator[](Turn<kSlots> turn) const { return tiles.passing[turn.slot()]; }
  __device__ __forceinline__ void release(Turn<kSlots> turn) const { state.passing.release(turn); }

  // This returns at once, but it keeps ptxas from moving the exponentials behind the wait for dP.
  __device__ __forceinline__ void hold(Accumulator& scores, Turn<kSlots> taken) const {
    scores.pin(), state.passing.wait_full(taken);
  }
};

template <class T, class Own>
__device__ __forceinline__ void start_scores(Accumulator& scores, const Own& own_of_scores, const Rows& of_scores,
                                             Accumulator& d_weights, const Own& own_of_d_weights,
                                             const Rows& of_d_weights) {
  begin_products();
  row_dots<T>(scores, own_of_scores, of_scores);
  commit_products();
  row_dots<T>(d_weights, own_of_d_weights, of_d_weights);
  commit_products();
}

// Takes `gradient` back through the norm of `unnormed`, and sums the warp's part of the gradient of its scales as
// `column_sums` does. The sequence has `rows` from the warp's first on.
template <class T>
__device__ __forceinline__ void pass_through_norm(Strips<kStrips>& gradient, Rows& unnormed, kernels::QkNorm norm,
                                                  int rows, int head_size, int warp, float2 (&scale_sums)[kStrips]) {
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
    UNROLLED(j, kSide / 8) {
      const int column = s * kSide + 8 * j;
      const auto* pair = reinterpret_cast<const float2*>(norm.scales + column) + lane() % 4;
      const float2 scales = column < head_size ? __ldg(pair) : float2{};
      UNROLLED(k, 4) {
        const int i = 4 * j + k, half = Accumulator::half(i);
        float& value = gradient.strip[s].at[i];
        value *= inverse[half];
        d_scales.at[i] = value * x(s, i);
        value *= k % 2 ? scales.y : scales.x;
        along[half] = fmaf(value, x(s, i), along[half]);
      }
    }
    scale_sums[s] = column_sums(d_scales);
  }
  UNROLLED(half, 2) along[half] = __fdividef(cuda::warp_sum<4>(along[half]), head_size) * inverse[half] * inverse[half];
  UNROLLED(s, kStrips)
    UNROLLED(i, 32) gradient.strip[s].at[i] = fmaf(-x(s, i), along[Accumulator::half(i)], gradient.strip[s].at[i]);
}

// Writes the warp's rows of the gradient through the item's last slot, once no product runs any more.
template <class T>
class RowWriter {
 public:
  __device__ RowWriter(Worker& worker, const Item& item)
      : p_(worker.p),
        worker_(worker),
        item_(item),
        row_(item.first_row + 16 * worker.warp),
        own_rows_(p_.args.rounded, item, row_),
        slot_(worker.take()) {}

  // For the sums of dQ (`part` 0) or dK (1). It reads the slot, so it comes first.
  __device__ __forceinline__ void write_turned(Strips<kStrips>& sums, const Positions& positions, int part) {
    const kernels::AttentionProblem& problem = p_.args.problem;
    p_.rotate_back(positions, sums);
    if (p_.norm.scales) {
      const kernels::QkNorm norm{p_.norm.scales + part * problem.head_size, p_.norm.epsilon};
      pass_through_norm<T>(sums, worker_[slot_], norm, item_.length - row_, problem.head_size, worker_.warp,
                           scale_sums_);
    }
    write(sums, part * problem.heads + item_.head, problem.scale);
  }

  // `head` counts among all those of a row.
  __device__ __forceinline__ void write(const Strips<kStrips>& gradient, int head, float scale) const {
    const kernels::AttentionProblem& problem = p_.args.problem;
    const Window<T, Fp8Format::e5m2> rows{
        p_.args.d_qkv,       own_rows_,        problem.qkv_width(), item_.first_token + row_, head * problem.head_size,
        item_.length - row_, problem.head_size};
    UNROLLED(s, kStrips)
      write_rows(rounded<T>(gradient.strip[s], scale, scale), worker_[slot_][s], worker_.warp, s, rows);
  }

  // Adds up the warps' parts of the gradient of the scales, and gives the slot back.
  __device__ __forceinline__ void finish(int part) const {
    const kernels::AttentionProblem& problem = p_.args.problem;
    if (p_.scale_partials) {
      const auto sums_of = [&](int warp) { return reinterpret_cast<float2*>(worker_[slot_][0].chunks[16 * warp]); };
      UNROLLED(s, kStrips) sums_of(worker_.warp)[32 * s + lane()] = scale_sums_[s];
      asm volatile("bar.sync %0, 128;" ::"r"(1 + worker_.team) : "memory");
      const int column = threadIdx.x % 128;
      float total = 0;
      UNROLLED(warp, 4) total += (&sums_of(warp)->x)[column];
      if (column < problem.head_size)
        p_.scale_partials[(2 * p_.place_of(item_, item_.head) + part) * problem.head_size + column] =
            total * problem.scale;
    }
    publish_shared();  // the copy engine writes here next
    worker_.release(slot_);
  }

 private:
  const Parameters& p_;
  const Worker& worker_;
  const Item& item_;
  const int row_;
  const OwnRows own_rows_;
  const Turn<kSlots> slot_;
  float2 scale_sums_[kStrips] = {};
};

}  // namespace engine::sm90::grouped

// How the attention kernels, which stay resident, share out their work. An item is one head of one run of a sequence's
// queries, or of its keys. No result depends on which block takes it.
#pragma once

#include "cuda/sm90/pipeline.cuh"
#include "cuda/work_counter.cuh"
#include "kernels/hopper_attention.h"

namespace engine::sm90 {

constexpr float kLog2e = 1.44269504089f;

struct alignas(16) Run {
  int sequence, first_token, length;  // of the whole sequence; a length of 0 ends the work
  int first_row;

  __device__ kernels::Span span() const { return {first_token, length}; }
};

struct Item : Run {
  int head;
};

__device__ __forceinline__ Item uniform(const Item& item) {
  return {{uniform(item.sequence), uniform(item.first_token), uniform(item.length), uniform(item.first_row)},
          uniform(item.head)};
}

// Ragged batches get a list of their runs, the longest first, from which blocks take one after another.
struct Plan {
  int taken[2], runs;  // two kernels may each go through the list
  Run list[1];
};

struct Work {
  kernels::Sequences sequences;
  int heads, run_length;
  Plan* plan;                 // null: the runs of a dense batch are taken in order
  cuda::WorkCounter counter;  // where there is no plan
  int round = 0;              // which of a plan's counts it uses

  HOST_DEVICE int runs_of_longest() const { return (sequences.max_length + run_length - 1) / run_length; }
  int64_t most_runs() const {
    return sequences.offsets ? sequences.tokens / run_length + sequences.count : sequences.count * runs_of_longest();
  }
  // Below most_runs(), and the same in whatever order the runs are taken.
  __device__ int number_of(const Run& run) const {
    const int first =
        sequences.offsets ? run.first_token / run_length + run.sequence : run.sequence * runs_of_longest();
    return first + run.first_row / run_length;
  }
  int64_t plan_bytes() const { return round_up(sizeof(Plan) + most_runs() * sizeof(Run), 128); }

  // Called by a whole warp, one of `takers` in the grid, until it gives the end.
  __device__ Item next(int takers) const {
    int index = 0;
    if (lane() == 0)
      index =
          plan ? atomicAdd(&plan->taken[round], 1) : counter.take(sequences.count * runs_of_longest() * heads, takers);
    index = __shfl_sync(cuda::kWholeWarp, index, 0);
    if (plan) return {index / heads < plan->runs ? plan->list[index / heads] : Run{}, index % heads};
    const int run = index / heads, sequence = run / runs_of_longest();
    if (sequence >= sequences.count) return {};
    return {{sequence, sequence * sequences.max_length, sequences.max_length, run % runs_of_longest() * run_length},
            index % heads};
  }
};

// Memory to clear on the way, in multiples of 16 bytes.
struct Zeroed {
  void* data = nullptr;
  int64_t bytes = 0;
};

// Fills in `work.plan`. A sequence's runs follow one another in it, from its last to its first.
void make_plan(const Work& work, Zeroed first, Zeroed second, const Gpu& gpu);

// The tiles of a [tokens, heads, head_size].
inline TileSource tiles_of(const kernels::AttentionProblem& problem, const void* tensor) {
  return TileSource(tensor, problem.sequences.tokens, problem.heads, problem.head_size);
}
inline TileSource qkv_tiles(const kernels::AttentionProblem& problem) {
  return TileSource(problem.qkv, problem.sequences.tokens, problem.qkv_heads(), problem.head_size);
}

// Calls `launch(type, drops, strips)`, with the number of strips of 64 columns that a head has.
template <class Launch>
void dispatch_kernel(const kernels::AttentionProblem& problem, Launch&& launch) {
  cuda::dispatch_half(problem.type, [&](auto tag) {
    cuda::dispatch_flag(problem.dropout.key, [&](auto drops) {
      problem.head_size > kSide ? launch(tag, drops, std::integral_constant<int, 2>{})
                                : launch(tag, drops, std::integral_constant<int, 1>{});
    });
  });
}

// A key's bias in the units of the unscaled scores; -infinity past the end of the sequence.
__device__ __forceinline__ float key_bias(const kernels::AttentionProblem& problem, const Item& item, int key) {
  if (key >= item.length) return -INFINITY;
  const kernels::ScoreBias& bias = problem.bias;
  if (!bias.values.data) return 0;
  const float value = cuda::read(bias.values, bias.row(item.sequence, item.head, 0) + key * bias.key_stride);
  return kernels::masked_or(value) * (problem.scale * problem.head_size);
}

}  // namespace engine::sm90

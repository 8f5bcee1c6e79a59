// Attention with relative positions on the tensor cores: half types, head sizes up to 64 in steps of 8, a full band,
// and a bias that is the same for every query. Hopper's kernels differ from the others' in their instructions alone.
#pragma once

#include "kernels/attention.h"

namespace engine::kernels {

constexpr int kDisentangledMostHeadSize = 64;

// How many blocks share the work of a head. In backward each writes one partial sum of the position table's gradient.
inline int disentangled_parts(const AttentionProblem& problem, int on_each_multiprocessor, const Gpu& gpu) {
  const int64_t tiles = problem.sequences.tokens / Distances::kBlock + problem.sequences.count;
  return std::clamp<int64_t>(on_each_multiprocessor * gpu.multiprocessors / problem.heads, 1, tiles);
}

template <class Arguments>
struct Disentangled {
  Arguments args;

  void on_cuda(const Gpu& gpu) const;
  void on_hopper(const Gpu& gpu) const;
};

}  // namespace engine::kernels

// Attention with relative positions on the tensor cores: half types, head sizes up to 64 in steps of 8, a full band,
// and a bias that is the same for every query. Hopper's kernels differ from the others' in their instructions alone.
#pragma once

#include "kernels/attention.h"

namespace engine::kernels {

constexpr int kDisentangledMostHeadSize = 64;

struct DisentangledForward {
  AttentionForward args;

  void on_cuda(const Gpu& gpu) const;
  void on_hopper(const Gpu& gpu) const;
};

// It writes `args.d_relative` in one part.
struct DisentangledBackward {
  AttentionBackward args;
  void* scratch;  // for each block's own sums of that gradient

  int64_t scratch_bytes(const Gpu& gpu) const;
  void on_cuda(const Gpu& gpu) const;
  void on_hopper(const Gpu& gpu) const;
};

}  // namespace engine::kernels

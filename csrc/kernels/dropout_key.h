// Draws dropout keys on a GPU from the state of torch's generator.
#pragma once

#include "kernels/types.h"

namespace engine::kernels {

struct DrawKeys {
  uint64_t seed, offset;
  const int64_t *replayed_seed, *replayed_offset;  // in a CUDA graph: the seed, and what adds to `offset`; else null
  int64_t lowest;                                  // a key lies less than 2^62 above it
  int64_t* keys;

  void on_cuda(int count, const Gpu& gpu) const;
};

}  // namespace engine::kernels

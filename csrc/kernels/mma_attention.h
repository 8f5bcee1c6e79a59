// Attention on the warp-level matrix instructions that every GPU since sm_75 has: head sizes up to 128 in steps of 8,
// fp16 or (from sm_80 on) bf16, and a bias that is the same for every query. It sums in a fixed order.
#pragma once

#include "kernels/attention.h"
#include "kernels/rotary.h"

namespace engine::kernels {

constexpr int kMmaMostHeadSize = 128;

struct MmaAttentionForward {
  AttentionForward args;

  void on_cuda(const Gpu& gpu) const;
};

struct MmaAttentionBackward {
  AttentionBackward args;
  Rotary rotary;  // none, or one that it `can_turn_back`, which dQ and dK are turned back by

  static bool can_turn_back(const Rotary& rotary) { return rotary.suits_hopper() && rotary.head_size >= 32; }

  void on_cuda(const Gpu& gpu) const;
};

}  // namespace engine::kernels

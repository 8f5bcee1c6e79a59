// Attention on Hopper: head sizes up to 128 in steps of 8, half types, and a bias that is the same for every query.
#pragma once

#include "kernels/attention.h"
#include "kernels/rotary.h"

namespace engine::kernels {

constexpr int kHopperMostHeadSize = 128;

struct HopperAttentionForward {
  AttentionForward args;
  void* scratch;

  int64_t scratch_bytes() const;
  void on_cuda(const Gpu& gpu) const;
};

struct HopperAttentionBackward {
  AttentionBackward args;
  Rotary rotary;  // none, or one that suits_hopper(), which dQ and dK are turned back by
  void* scratch;
};

// For any length and band, and quickest where a query sees few keys.
struct HopperShortAttentionBackward : HopperAttentionBackward {
  float* bias_partials;  // [bias_parts(), 3 hidden]: partial column sums of d_qkv; optional, and not with `rotary`

  int64_t scratch_bytes() const;
  int64_t bias_parts() const;
  void on_cuda(const Gpu& gpu) const;
};

// For a full band.
struct HopperLongAttentionBackward : HopperAttentionBackward {
  int64_t scratch_bytes() const;
  void on_cuda(const Gpu& gpu) const;
};

}  // namespace engine::kernels

// Attention on Hopper: head sizes up to 128 in steps of 8, half types, and a bias that is the same for every query.
#pragma once

#include "kernels/attention.h"
#include "kernels/qk_norm.h"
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

// For heads above 64, without dropout. It does the work of FinishQkvGradient too, so its d_qkv has the QKV's own shape.
struct HopperGroupedAttentionBackward : HopperAttentionBackward {
  const void* unnormed;  // [tokens, qk_width()]; null without a norm
  QkNorm norm;
  float* scale_partials;  // [parts(), 2, head_size]: sums for the gradient of the norm's scales; may be null

  int64_t parts() const;
  int64_t scratch_bytes() const;
  void on_cuda(const Gpu& gpu) const;
};

}  // namespace engine::kernels
